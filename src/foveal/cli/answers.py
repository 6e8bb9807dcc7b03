"""One prompt, and how an answer is printed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from foveal.api.loading import load
from foveal.api.settings import checked, stated
from foveal.api.stream import Stream
from foveal.cli.drawing import draw_boxes, picture_to_draw_on
from foveal.cli.output import emit
from foveal.engine.job import Answer
from foveal.errors import FovealError
from foveal.media.outline import Outline
from foveal.progress import log
from foveal.prompt.messages import Viewing, read_shown

_FIELDS = ("text", "token_ids", "prompt_tokens", "finish_reason", "timings")
_FIELDS_UNLESS_EMPTY = ("boxes", "warnings")


def answer_once(
    prompt: str,
    media: Sequence[str],
    loading: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    as_json: bool,
    draw: Path | None,
) -> None:
    # A wrong path is reported before a model is downloaded and compiled.
    viewing = checked(Viewing, stated(options))
    opened: list[Any] = [each for path in media for each in read_shown(path, viewing)]
    picture = draw and picture_to_draw_on(draw, media, opened)
    with load(**{**loading, "max_batch": min(1, loading["max_batch"])}) as model:
        vision = model._prompts.vision
        if draw and not (vision and vision.inputs.box_space(Outline((1, 1, 1)))):
            raise FovealError(
                "Foveal knows no format of boxes for this model. Leave --draw out, or choose a Qwen."
            )
        with model.stream(prompt, opened, **options) as stream:
            if as_json:
                emit(json.dumps(answer_fields(stream.answer)) + "\n")
            else:
                print_stream(stream)
            if draw and picture:
                draw_boxes(picture, stream.answer.boxes, draw)


def answer_fields(answer: Answer) -> dict[str, Any]:
    fields = asdict(replace(answer, parsed=None))
    return {name: fields[name] for name in (*_FIELDS, *filter(fields.get, _FIELDS_UNLESS_EMPTY))}


def print_stream(stream: Stream) -> None:
    for piece in stream:
        emit(piece)
    emit("\n")
    if stream.answer.finish_reason == "length":
        log.warning(
            "The answer was cut at %d tokens, by --max-tokens or the context.", len(stream.answer.token_ids)
        )
