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

MODEL_HELP = "A Hugging Face model id, a checkpoint directory, or a folder that foveal export wrote."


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
    typer.Argument(
        metavar="[MEDIA]...",
        help="Images, videos, PDFs, or vision encoder outputs saved from Python.",
        show_default=False,
    ),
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
    typer.Option(
        "--model", "-m", metavar="MODEL", help="The retrieval model. Default: the one that made the index."
    ),
]

MEDIA = _group(
    [
        _flag(
            "detail",
            Detail,
            "The resolution at which the model sees images. full uses the checkpoint's own preprocessing. "
            "auto does not enlarge small images, and encodes repeated tiles and frames only once. low is "
            "the fastest: one tile, or 512x512 pixels.",
            default="full",
        ),
        _flag(
            "max_pixels",
            int,
            "Resize each image or video frame to at most this many pixels. Default: the checkpoint's limit.",
        ),
        _flag("fps", float, "How many frames to sample from each second of a video. Default: the model's."),
        _flag("max_frames", int, "The most frames taken from a video, spread over its length."),
    ]
)
PAGES = _group(
    [
        _flag(
            "pages",
            str,
            "Which pages of each PDF or TIFF to read. 5- means from page 5 to the end. Default: all.",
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
            "Skip each video up to this time, given in seconds, mm:ss or hh:mm:ss.",
            metavar="TIME",
        ),
        _flag(
            "end",
            str,
            "Stop each video at this time, given in seconds, mm:ss or hh:mm:ss.",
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
            "How long the model reasons, if its chat template has levels. Every level except none turns "
            "--thinking on.",
        ),
        _switch(
            "preserve_thinking",
            "Whether earlier answers keep their reasoning in the prompt. Default: the chat template's.",
        ),
        _flag("max_tokens", int, "The most tokens in an answer.", default=DEFAULT_MAX_TOKENS),
        _flag("temperature", float, "The sampling temperature; 0 is greedy. Default: the checkpoint's."),
        _flag("top_k", int, "Sample from this many of the likeliest tokens. 0 means all of them."),
        _flag("top_p", float, "Sample from the likeliest tokens whose probabilities add up to this."),
        _flag("min_p", float, "Drop tokens whose probability is below this share of the likeliest token's."),
        _flag(
            "repetition_penalty",
            float,
            "A value above 1 makes tokens that are already in the prompt or the answer less likely.",
        ),
        _flag("presence_penalty", float, "Lowers a token's logit by this much if the answer already has it."),
        _flag(
            "frequency_penalty", float, "Lowers a token's logit by this much for each time it has appeared."
        ),
        _flag("no_repeat_ngram_size", int, "Never repeat a sequence of N tokens in the answer.", metavar="N"),
        _flag(
            "repetition_detection",
            bool,
            "Stop an answer that has fallen into a loop.",
            "--repetition-detection",
        ),
        _flag("seed", int, "The random seed, which makes sampling repeatable."),
        _flag("stop", list[str], "End the answer just before this text. Can be repeated."),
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
        _flag("schema", Path, "Answer with JSON that fits the JSON schema in this file.", metavar="FILE"),
    ]
)
# A conversation on the terminal has no use for these.
SINGLE_ANSWER = _group(
    [
        _flag(
            "choice",
            list[str],
            "Answer with one of a fixed set of labels. Repeat it for each label. The likeliest is printed, "
            "and --json adds each label's probability.",
            metavar="LABEL",
        ),
        _flag(
            "tools",
            Path,
            "A JSON list of the tools that the model may call, in OpenAI's format.",
            metavar="FILE",
        ),
        _flag(
            "tool_choice",
            str,
            "Whether the model may call a tool (auto), must not (none), must call one (required), or must "
            "call the tool NAME. Default: auto.",
            metavar="auto|none|required|NAME",
        ),
        _switch("parallel_tool_calls", "Whether an answer may have several tool calls. Default: yes."),
        _flag("logprobs", bool, "Add each token's log-probability to the output of --json.", "--logprobs"),
        _flag(
            "top_logprobs",
            int,
            "Add the N likeliest tokens at each position to the output of --json. Implies --logprobs.",
            metavar="N",
        ),
        _flag("n", int, "Sample N answers to the prompt. Default: 1.", "--n", "-n", metavar="N"),
        _flag(
            "draft",
            Path,
            "A text file that the answer is likely to resemble, for speculative decoding. It makes the "
            "answer faster, and never changes it.",
            metavar="FILE",
        ),
        _flag(
            "continue_final_message",
            bool,
            "With --batch, treat the last message of each line as the start of the answer, and continue it.",
            "--continue-final-message",
        ),
    ]
)

PRECISION = _group(
    [
        _flag(
            "precision",
            Precision,
            "The data type of the weights. Default: int8, except f16 on qnn, and f16 on cuda for a "
            "checkpoint that is not quantised.",
        )
    ]
)
DEVICES = _group(
    [
        _flag(
            "device",
            str,
            "Where the model runs. cuda:1 picks one of several GPUs, and cuda:0,cpu splits the decoder "
            "across two devices. Default: cpu, or the device that a folder was exported for.",
            metavar="cpu|cuda|qnn|openvino",
        ),
        _flag(
            "tower_device",
            str,
            "Where the vision encoder runs. Default: the first device of --device.",
            metavar="DEVICE",
        ),
        _flag(
            "stages",
            int,
            "Split the decoder into this many pipeline stages, which can run on different devices.",
        ),
    ]
)
THREADS = _group([_flag("threads", int, "How many CPU threads to use. Default: one for each physical core.")])
ENGINE = _group(
    [
        _flag("max_batch", int, "The most requests that are decoded together.", default=DEFAULT_MAX_BATCH),
        _flag(
            "cache_mb",
            int,
            "The memory for reusing the KV cache of earlier prompts and encoded images, in MB.",
            default=DEFAULT_CACHE_MB,
        ),
        _flag(
            "context",
            int,
            "The context length: the most tokens in a prompt and its answer together. Default: the model's.",
        ),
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
            "Calibrate int4 or int8 quantisation on text that the model generates. The answers are closer "
            "to those at f32, but compiling takes minutes or more. Default: off.",
        ),
    ]
)
SOURCE = _group(
    [
        _flag(
            "base",
            str,
            "The base model of a LoRA adapter: a Hugging Face model id or a directory. Default: the one "
            "that the adapter names.",
            metavar="CHECKPOINT",
            autocompletion=hub_ids,
        ),
        _flag("revision", str, "The branch, tag or commit of the model to download."),
        _flag("token", str, "A Hugging Face access token. Default: HF_TOKEN, or the saved login."),
        _flag("offline", bool, "Use only what is already downloaded.", "--offline", default=False),
    ]
)
LOADING = PRECISION | DEVICES | THREADS | ENGINE | VARIANT | SOURCE

SERVER = _group(
    [
        _flag(
            "api_key",
            str,
            "Require clients to send this key as a bearer token.",
            envvar="FOVEAL_API_KEY",
            metavar="KEY",
        ),
        _flag(
            "served_model_name",
            str,
            "The model name that the API reports. Default: the model's own name.",
            metavar="NAME",
        ),
        _flag(
            "allowed_media_domains",
            list[str],
            "A host that the server may download images, videos and PDFs from. Can be repeated.",
            metavar="HOST[:PORT]",
        ),
        _flag(
            "allowed_local_media_path",
            str,
            "A directory that the server may read file:// URLs from.",
            metavar="DIRECTORY",
        ),
        _flag(
            "allowed_origins",
            list[str],
            "A site whose web pages may call the server. Can be repeated.",
            metavar="ORIGIN",
        ),
        _flag(
            "max_queue", int, "How many requests may wait in the queue.", default=SERVER_DEFAULTS["max_queue"]
        ),
        _flag(
            "max_body_mb",
            int,
            "The size limit for a request's body, and for what its URLs download, in MB.",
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
            "The most pixels in an uploaded image or video frame, before it is resized.",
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
