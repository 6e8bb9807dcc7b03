"""The choices that users make. This module is light, so that `foveal --help` stays quick."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from pydantic import BaseModel

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PAGE_MODEL = "ibm-granite/granite-docling-258M"
DEFAULT_MAX_TOKENS = 1024
DEFAULT_MAX_BATCH = 8
DEFAULT_CACHE_MB = 1024
DEFAULT_HITS = 5
SERVER_DEFAULTS = {
    "max_queue": 64,
    "max_body_mb": 64,
    "max_media": 32,
    "max_input_pixels": 64_000_000,
    "fetch_timeout": 20,
}

Precision = Literal["f32", "f16", "int8", "int4"]
Target = Literal["cpu", "cuda", "static", "genai"]
Device = Literal["cpu", "cuda", "qnn", "openvino"]
Form = Literal["cpu", "cuda", "static"]  # in which one graph is written
Detail = Literal["full", "auto", "low"]
OutputFormat = Literal["markdown", "html", "json", "text"]
SearchMode = Literal["text", "vector", "hybrid"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class LoadOptions(TypedDict, total=False):
    """The arguments of `load` that apply to a retriever."""

    precision: Precision | None
    device: str | Sequence[str] | None
    tower_device: str | None
    stages: int | None
    threads: int | None
    base: str | os.PathLike[str] | None
    revision: str | None
    token: str | None
    offline: bool


class MediaOptions(TypedDict, total=False):
    """The resolution of images and the number of video frames that the model sees."""

    detail: Detail | None
    max_pixels: int | None
    fps: float | None
    max_frames: int | None


class ServerOptions(MediaOptions, total=False):
    """The flags of `foveal serve` that are not those of `load`."""

    api_key: str | None
    served_model_name: str | None
    allowed_media_domains: Sequence[str] | None
    allowed_local_media_path: str | os.PathLike[str] | None
    allowed_origins: Sequence[str] | None
    max_queue: int | None
    max_body_mb: int | None
    max_media: int | None
    max_input_pixels: int | None
    fetch_timeout: float | None


class ExcerptOptions(MediaOptions, total=False):
    """Which part of each video the model sees: in seconds, or as mm:ss or hh:mm:ss."""

    start: float | str | None
    end: float | str | None


class DocumentOptions(ExcerptOptions, total=False):
    pages: str | int | Iterable[int] | None
    password: str | None


class PromptOptions(DocumentOptions, total=False):
    """The options that shape the prompt."""

    thinking: bool | None
    reasoning_effort: ReasoningEffort | None
    preserve_thinking: bool | None
    continue_final_message: bool | None
    tools: Sequence[Mapping[str, Any]] | None


class Options(PromptOptions, total=False):
    """The settings of one request. One that is absent or None takes the checkpoint's value."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    repetition_detection: bool | Mapping[str, int] | None
    seed: int | None
    stop: str | Sequence[str] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    schema: "Mapping[str, Any] | type[BaseModel] | None"
    choice: Sequence[str] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    n: int | None
    draft: str | None


class EngineOptions(LoadOptions, total=False):
    """The arguments of `load`."""

    max_batch: int | None
    cache_mb: int | None
    context: int | None
    hico: bool | None
    calibrate: bool | None
    prompt_lookup: bool | None


class BatchOptions(Options, EngineOptions, total=False):
    """The options of every request of a batch, and the arguments of `load`."""


class ConvertOptions(EngineOptions, total=False):
    """Which pages are converted and how much of each the model sees, and the arguments of `load`."""

    pages: str | int | Iterable[int] | None
    password: str | None
    detail: Detail | None
    max_pixels: int | None
