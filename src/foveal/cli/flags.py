"""Flags that several commands share. Each is named after the Python argument that it sets."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from foveal.options import (
    DEFAULT_CACHE_MB,
    DEFAULT_MAX_BATCH,
    DEFAULT_MAX_TOKENS,
    SERVER_DEFAULTS,
    Detail,
    Precision,
    ReasoningEffort,
)

Command = TypeVar("Command", bound=Callable[..., None])
Flags = dict[str, inspect.Parameter]  # by the name of the Python argument

MODEL_HELP = "A hub id, a checkpoint directory or a Foveal folder."


def compiled_names(incomplete: str) -> list[str]:
    """Completions for the shell, which offers files if none of these fits."""
    from foveal.compiler.inventory import entries

    return sorted({each.model for each in entries() if each.model.startswith(incomplete)})


def hub_ids(incomplete: str) -> list[str]:
    return [name for name in compiled_names(incomplete) if "/" in name]


def taking(*groups: Flags) -> Callable[[Command], Command]:
    """Add these flags to a command, after its own. It receives them in its `**` parameter."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = [*own, *(flag for group in groups for flag in group.values())]
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add


def only(group: Flags, *names: str) -> Flags:
    return {name: group[name] for name in names}


def without(group: Flags, *names: str) -> Flags:
    return {name: flag for name, flag in group.items() if name not in names}


def _flag(
    name: str, kind: Any, help_: str, *spellings: str, default: Any = None, **more: Any
) -> inspect.Parameter:
    kind = kind | None if default is None else kind
    annotation: Any = Annotated[kind, typer.Option(*spellings, help=help_, **more)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _switch(name: str, help_: str) -> inspect.Parameter:
    """A pair of flags that turn something on and off. Without either, its value is None."""
    spelling = name.replace("_", "-")
    return _flag(name, bool, help_, f"--{spelling}/--no-{spelling}")


def _group(flags: Iterable[inspect.Parameter]) -> Flags:
    return {flag.name: flag for flag in flags}


Model = Annotated[
    str, typer.Option("--model", "-m", metavar="MODEL", help=MODEL_HELP, autocompletion=hub_ids)
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=hub_ids)]
Media = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MEDIA]...", help="Images, videos, PDFs or encoded media.", show_default=False),
]
Documents = Annotated[list[str], typer.Argument(metavar="PATH...", help="PDFs, images and folders of them.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Spread the work over a Ray cluster: HOST:PORT, auto or local."),
]
IndexFolder = Annotated[str, typer.Argument(metavar="INDEX", help="The index's directory.")]
Retriever = Annotated[
    str | None,
    typer.Option("--model", "-m", metavar="MODEL", help="A retriever. Default: the one that made the index."),
]

MEDIA = _group(
    [
        _flag(
            "detail",
            Detail,
            "How much of an image the model sees. full is the checkpoint's preprocessing; auto does not "
            "enlarge, and skips repeats; low is one tile, or 512x512.",
            default="full",
        ),
        _flag("max_pixels", int, "The largest area that an image or a frame is resized to."),
        _flag("fps", float, "Frames sampled from each second of a video. Default: the model's."),
        _flag("max_frames", int, "The most frames taken from a video, spread over its length."),
    ]
)
PAGES = _group(
    [
        _flag(
            "pages",
            str,
            "Which pages of each PDF or TIFF to read; 5- is the rest. Default: all.",
            metavar="1-3,7",
        ),
        _flag("password", str, "The password of an encrypted PDF.", envvar="FOVEAL_PDF_PASSWORD"),
    ]
)
EXCERPT = _group(
    [
        _flag(
            "start",
            str,
            "Show the model each video from this time on: seconds, mm:ss or hh:mm:ss.",
            metavar="TIME",
        ),
        _flag(
            "end",
            str,
            "Show the model each video up to this time: seconds, mm:ss or hh:mm:ss.",
            metavar="TIME",
        ),
    ]
)
ANSWER = _group(
    [
        _switch("thinking", "Whether the model reasons before it answers. Default: the chat template's."),
        _flag(
            "reasoning_effort",
            ReasoningEffort,
            "How long the model reasons, if its chat template has levels. All but none turn thinking on.",
        ),
        _switch(
            "preserve_thinking",
            "Whether earlier answers keep their reasoning in the prompt. Default: the chat template's.",
        ),
        _flag("max_tokens", int, "The most tokens in an answer.", default=DEFAULT_MAX_TOKENS),
        _flag("temperature", float, "The sampling temperature; 0 is greedy. Default: the checkpoint's."),
        _flag("top_k", int, "Sample from this many of the likeliest tokens; 0 is all."),
        _flag("top_p", float, "Sample from the likeliest tokens whose probabilities add up to this."),
        _flag("min_p", float, "Drop tokens whose probability is below this share of the likeliest token's."),
        _flag(
            "repetition_penalty", float, "Above 1, makes the tokens of the prompt and the answer less likely."
        ),
        _flag("presence_penalty", float, "Lowers a token's logit by this much if the answer already has it."),
        _flag("frequency_penalty", float, "Lowers a token's logit once for each time it has appeared."),
        _flag(
            "no_repeat_ngram_size", int, "Never let a run of N tokens come twice in the answer.", metavar="N"
        ),
        _flag(
            "repetition_detection",
            bool,
            "Stop an answer that has fallen into a loop.",
            "--repetition-detection",
        ),
        _flag("seed", int, "Makes sampling repeatable."),
        _flag("stop", list[str], "End the answer before this text. Can be repeated."),
        _flag(
            "include_stop_str_in_output",
            bool,
            "Keep the --stop text at the end of the answer.",
            "--include-stop-str-in-output",
        ),
        _switch(
            "skip_special_tokens",
            "Drop all special tokens from the answer, or keep them all. "
            "Default: keep content tags such as DocTags, and drop chat control tokens.",
        ),
        _flag("schema", Path, "A JSON schema that the answer must fit.", metavar="FILE"),
    ]
)
# A conversation on the terminal has no use for these.
SINGLE_ANSWER = _group(
    [
        _flag(
            "choice",
            list[str],
            "A label that the answer can be. Repeat it for each label. The likeliest is printed, "
            "and --json adds each label's probability.",
            metavar="LABEL",
        ),
        _flag(
            "tools",
            Path,
            "A JSON list of the tools that the model may call, in OpenAI's form.",
            metavar="FILE",
        ),
        _flag(
            "tool_choice",
            str,
            "Whether the model must call a tool, or which one. Default: auto.",
            metavar="auto|none|required|NAME",
        ),
        _switch("parallel_tool_calls", "Whether an answer may have several tool calls. Default: it may."),
        _flag("logprobs", bool, "Add each token's log-probability to the JSON output.", "--logprobs"),
        _flag(
            "top_logprobs",
            int,
            "Also add the N likeliest tokens at each place. Implies --logprobs.",
            metavar="N",
        ),
        _flag("n", int, "Sample N answers to the prompt. Default: 1.", "--n", "-n", metavar="N"),
        _flag(
            "draft",
            Path,
            "A text that the answer is likely to resemble. It speeds the answer up, and never changes it.",
            metavar="FILE",
        ),
        _flag(
            "continue_final_message",
            bool,
            "In a batch, continue each line's last message, which is the start of the answer.",
            "--continue-final-message",
        ),
    ]
)

PRECISION = _group(
    [
        _flag(
            "precision",
            Precision,
            "The type of the weights. Default: int8, or f16 on qnn, and on cuda "
            "unless the checkpoint is quantised.",
        )
    ]
)
DEVICES = _group(
    [
        _flag(
            "device",
            str,
            "Where the model runs. Name a unit as in cuda:1, or a device for each stage as in cuda:0,cpu. "
            "Default: cpu, or the folder's.",
            metavar="cpu|cuda|qnn|openvino",
        ),
        _flag(
            "tower_device",
            str,
            "Where the vision encoder runs. Default: with the decoder's first stage.",
            metavar="DEVICE",
        ),
        _flag("stages", int, "Cut the decoder into this many graphs, one for each device."),
    ]
)
THREADS = _group([_flag("threads", int, "How many CPU threads to use. Default: one for each physical core.")])
ENGINE = _group(
    [
        _flag("max_batch", int, "How many requests decode together.", default=DEFAULT_MAX_BATCH),
        _flag(
            "cache_mb",
            int,
            "The most that the prefix and vision caches hold, in MB.",
            default=DEFAULT_CACHE_MB,
        ),
        _flag("context", int, "The most tokens in a prompt and its answer. Default: the model's."),
        _switch(
            "prompt_lookup",
            "Speculative decoding from the prompt or a draft, for answers that repeat them. "
            "Default: on wherever the output stays the same.",
        ),
    ]
)
VARIANT = _group(
    [
        _switch(
            "hico",
            "Whether VideoChat-Flash drops visual tokens inside its decoder. Default: as config.json says.",
        ),
        _switch(
            "calibrate",
            "Round int4 or int8 weights to suit samples that the model writes. The answers are closer "
            "to f32's, but compiling takes minutes or more. Default: off.",
        ),
    ]
)
SOURCE = _group(
    [
        _flag(
            "base",
            str,
            "The base model of a LoRA adapter: a hub id or a directory. Default: the one that it names.",
            metavar="CHECKPOINT",
            autocompletion=hub_ids,
        ),
        _flag("revision", str, "A branch, tag or commit on the hub."),
        _flag("token", str, "A hub token. Default: HF_TOKEN, or the saved login."),
        _flag("offline", bool, "Use only what is already downloaded.", "--offline", default=False),
    ]
)
LOADING = PRECISION | DEVICES | THREADS | ENGINE | VARIANT | SOURCE

SERVER = _group(
    [
        _flag(
            "api_key", str, "The bearer token that callers must send.", envvar="FOVEAL_API_KEY", metavar="KEY"
        ),
        _flag("served_model_name", str, "The model's name in responses. Default: its own.", metavar="NAME"),
        _flag(
            "allowed_media_domains",
            list[str],
            "A host that media URLs may be fetched from. Can be repeated.",
            metavar="HOST[:PORT]",
        ),
        _flag(
            "allowed_local_media_path",
            str,
            "A directory that file URLs may be read from.",
            metavar="DIRECTORY",
        ),
        _flag(
            "allowed_origins",
            list[str],
            "A site whose web pages may call the server. Can be repeated.",
            metavar="ORIGIN",
        ),
        _flag("max_queue", int, "How many requests may wait.", default=SERVER_DEFAULTS["max_queue"]),
        _flag(
            "max_body_mb",
            int,
            "The largest request body, and the most that its URLs may give, in MB.",
            default=SERVER_DEFAULTS["max_body_mb"],
        ),
        _flag(
            "max_media",
            int,
            "The most images, videos and pages in a request.",
            default=SERVER_DEFAULTS["max_media"],
        ),
        _flag(
            "max_input_pixels",
            int,
            "The most pixels of an image or a frame, as it is sent.",
            default=SERVER_DEFAULTS["max_input_pixels"],
        ),
        _flag(
            "fetch_timeout",
            float,
            "The time allowed for fetching all of a request's URLs.",
            default=SERVER_DEFAULTS["fetch_timeout"],
            metavar="SECONDS",
        ),
    ]
)
