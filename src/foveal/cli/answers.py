"""One prompt, and how an answer is printed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from foveal.api.loading import load
from foveal.api.stream import Stream
from foveal.cli.output import emit
from foveal.engine.job import Answer
from foveal.progress import log
from foveal.prompt.messages import read_medium

_FIELDS = ("text", "token_ids", "prompt_tokens", "finish_reason", "timings")


def answer_once(
    prompt: str,
    media: Sequence[str],
    loading: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    as_json: bool,
) -> None:
    # A wrong path is reported before a model is downloaded and compiled.
    opened: list[Any] = [read_medium(path) for path in media]
    with load(**loading) as model, model.stream(prompt, opened, **options) as stream:
        if as_json:
            emit(json.dumps(answer_fields(stream.answer)) + "\n")
        else:
            print_stream(stream)


def answer_fields(answer: Answer) -> dict[str, Any]:
    fields = asdict(answer)
    return {name: fields[name] for name in _FIELDS}


def print_stream(stream: Stream) -> None:
    for piece in stream:
        emit(piece)
    emit("\n")
    if stream.answer.finish_reason == "length":
        log.warning(
            "The answer was cut at %d tokens, by --max-tokens or the context.", len(stream.answer.token_ids)
        )
