"""Flags that several commands share. Each is named after the Python argument that it sets."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from foveal import options
from foveal.errors import FovealError

MODEL_HELP = "A hub id, a checkpoint directory or a Foveal folder."


def compiled_names(incomplete: str) -> list[str]:
    """For the shell. It offers files where none of these fits."""
    from foveal.compiler.inventory import entries

    return sorted({each.model for each in entries() if each.model.startswith(incomplete)})


def hub_ids(incomplete: str) -> list[str]:
    return [name for name in compiled_names(incomplete) if "/" in name]


Model = Annotated[
    str, typer.Option("--model", "-m", metavar="MODEL", help=MODEL_HELP, autocompletion=hub_ids)
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=hub_ids)]
Media = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MEDIA]...", help="Pictures, videos, PDFs or encoded media.", show_default=False),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Precision = Annotated[options.Precision | None, typer.Option(help="Default: int8, or f16 on cuda and qnn.")]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="cpu|cuda|qnn|openvino",
        help="Or a unit, as in cuda:1, or one a stage, as in cuda:0,cpu. Default: cpu, or the folder's.",
    ),
]
TowerDevice = Annotated[
    str | None, typer.Option(metavar="DEVICE", help="For the vision tower. Default: the first stage's.")
]
Stages = Annotated[
    int | None, typer.Option(help="Cut the decoder into this many graphs, one for each device.")
]
Threads = Annotated[int | None, typer.Option(help="Default: one for each physical core.")]
MaxBatch = Annotated[int, typer.Option(help="How many requests decode together.")]
CacheMb = Annotated[int, typer.Option(help="The most that the prefix and vision caches hold, in MB.")]
Context = Annotated[int | None, typer.Option(help="The most tokens in a request. Default: the model's.")]
Hico = Annotated[
    bool | None,
    typer.Option(
        "--hico/--no-hico",
        help="VideoChat-Flash drops visual tokens inside its decoder. Default: config.json's.",
    ),
]
PromptLookup = Annotated[
    bool | None,
    typer.Option(
        "--prompt-lookup/--no-prompt-lookup",
        help="Guess ahead where the answer repeats its input. Default: on wherever that is exact.",
    ),
]
Base = Annotated[
    str | None,
    typer.Option(
        metavar="CHECKPOINT",
        help="The base model of a LoRA adapter: a hub id or a directory. Default: the one that it names.",
        autocompletion=hub_ids,
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Token = Annotated[str | None, typer.Option(help="A hub token. Default: HF_TOKEN, or the saved login.")]
Offline = Annotated[bool, typer.Option("--offline", help="Use only what is already downloaded.")]

Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Spread the work over a Ray cluster: HOST:PORT, auto or local."),
]
IndexFolder = Annotated[str, typer.Argument(metavar="INDEX", help="The index's directory.")]
Retriever = Annotated[
    str | None,
    typer.Option("--model", "-m", metavar="MODEL", help="A retriever. Default: the one that made the index."),
]

Detail = Annotated[
    options.Detail,
    typer.Option(
        help="full is the checkpoint's preprocessing; auto does not enlarge, and skips repeats; "
        "low is one tile, or 512x512."
    ),
]
MaxPixels = Annotated[
    int | None, typer.Option(help="The largest area that a picture or a frame is resized to.")
]
Fps = Annotated[
    float | None, typer.Option(help="Frames sampled from each second of a video. Default: the model's.")
]
MaxFrames = Annotated[int | None, typer.Option(help="The most frames of a video, spread over its length.")]
Pages = Annotated[
    str | None, typer.Option(metavar="1-3,7", help="Of each PDF or TIFF; 5- is the rest. Default: all.")
]
Password = Annotated[str | None, typer.Option(envvar="FOVEAL_PDF_PASSWORD", help="That opens a PDF.")]
Thinking = Annotated[
    bool | None, typer.Option("--thinking/--no-thinking", help="Default: the chat template's.")
]
MaxTokens = Annotated[int, typer.Option(help="The longest answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the checkpoint's.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many tokens; 0 is all.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that add up to this.")]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest.")]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, avoids tokens of the prompt and answer.")
]
PresencePenalty = Annotated[
    float | None, typer.Option(help="Taken from the logit of a token already written.")
]
FrequencyPenalty = Annotated[float | None, typer.Option(help="The same, once for each time it was written.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text. Can be repeated.")]
IncludeStop = Annotated[
    bool | None,
    typer.Option("--include-stop-str-in-output", help="Keep the --stop text at the end of the answer."),
]
SkipSpecialTokens = Annotated[
    bool | None,
    typer.Option(
        "--skip-special-tokens/--no-skip-special-tokens",
        help="Drop all special tokens from the answer, or keep them all. "
        "Default: keep content tags such as DocTags, and drop chat control tokens.",
    ),
]
Schema = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON schema that the answer must fit.")]

_LOAD = (
    "model",
    "precision",
    "device",
    "tower_device",
    "stages",
    "threads",
    "max_batch",
    "cache_mb",
    "context",
    "hico",
    "prompt_lookup",
    "base",
    "revision",
    "token",
    "offline",
)


def for_load(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _LOAD if name in given}


def for_request(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked here, so that a wrong value is reported before a model is downloaded and compiled."""
    from foveal.api.settings import RequestSettings, checked, stated

    chosen = {name: given[name] for name in options.Options.__optional_keys__ if name in given}
    if chosen.get("schema"):
        chosen["schema"] = _read_schema(Path(chosen["schema"]))
    checked(RequestSettings, stated(chosen))
    return chosen


def _read_schema(path: Path) -> Any:
    from foveal.prompt.grammars import MAX_DEPTH

    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise FovealError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except RecursionError as error:
        raise FovealError(
            f"{path} is nested more than {MAX_DEPTH} deep. Flatten it, as with $ref."
        ) from error
    except ValueError as error:
        raise FovealError(f"{path} is not JSON: {error}. Mend it.") from error
    if not isinstance(schema, dict):
        raise FovealError(f'{path} is not a JSON schema. Write an object, such as {{"type": "string"}}.')
    return schema
