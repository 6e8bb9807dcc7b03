"""One prompt, and how an answer is printed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.api.batches.parsed import has_schema, with_parsed
from foveal.api.loading import load_model
from foveal.api.model import frontend_of
from foveal.api.settings import LoadSettings
from foveal.cli.drawing import draw_boxes, picture_to_draw_on
from foveal.cli.output import emit
from foveal.errors import FovealError
from foveal.frontend.answers import Answer, answer_fields
from foveal.frontend.settings import RequestSettings
from foveal.frontend.stream import Stream
from foveal.media.outline import Outline
from foveal.progress import log
from foveal.prompt.messages import Messages, read_shown


def answer_once(
    prompt: str,
    media: Sequence[str],
    loading: LoadSettings,
    settings: RequestSettings,
    *,
    prefill: str | None,
    as_json: bool,
    draw: Path | None,
) -> None:
    if settings.wants_logprobs and not as_json:
        raise FovealError("Log-probabilities are printed only in JSON. Add --json.")
    if prefill is not None:
        settings = settings.overridden_by(RequestSettings(continue_final_message=True))
    elif settings.continue_final_message:
        raise FovealError(
            "--continue-final-message is for a batch. Give the start of the answer with --prefill."
        )
    # A wrong path is reported before a model is downloaded and compiled.
    opened: list[Any] = [each for path in media for each in read_shown(path, settings)]
    picture = draw and picture_to_draw_on(draw, media, opened)
    with load_model(loading.model_copy(update={"max_batch": min(settings.n, loading.max_batch)})) as model:
        vision = frontend_of(model).prompts.vision
        if draw and not (vision and vision.inputs.box_space(Outline((1, 1, 1)))):
            raise FovealError(
                "Foveal knows no bounding box format for this model. Leave --draw out, or choose a Qwen "
                "model."
            )
        with frontend_of(model).stream(messages_of(prompt, prefill), opened, settings) as stream:
            if as_json:
                fields = answer_fields(stream.answer)
                emit(json.dumps(with_parsed(fields) if has_schema(settings) else fields) + "\n")
            else:
                print_stream(stream)
            if draw and picture:
                draw_boxes(picture, stream.answer.boxes, draw)


def messages_of(prompt: str, prefill: str | None) -> str | Messages:
    if prefill is None:
        return prompt
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": prefill}]


def print_stream(stream: Stream) -> None:
    """Print the answer as it is written, and then any alternatives, each after a blank line."""
    for piece in stream:
        emit(piece)
    emit("\n")
    _warn_if_cut(stream.answer)
    for other in stream.answer.alternatives:
        emit(f"\n{other.text}\n")
        _warn_if_cut(other)


def _warn_if_cut(answer: Answer) -> None:
    if answer.finish_reason == "length":
        log.warning("The answer was cut at %d tokens, by --max-tokens or the context.", len(answer.token_ids))
    elif answer.finish_reason == "repetition":
        log.warning("The answer was stopped at %d tokens, because it repeated itself.", len(answer.token_ids))
