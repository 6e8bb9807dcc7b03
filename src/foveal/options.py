"""The choices that users make. This module is light, so that `foveal --help` stays quick."""

from collections.abc import Sequence
from typing import Literal, TypedDict

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MAX_TOKENS = 1024
DEFAULT_MAX_BATCH = 8
DEFAULT_CACHE_MB = 1024
DEFAULT_HITS = 5

Precision = Literal["f32", "f16", "int8", "int4"]
Target = Literal["cpu", "cuda", "static", "genai"]
Device = Literal["cpu", "cuda", "qnn", "openvino"]
Form = Literal["cpu", "cuda", "static"]  # in which one graph is written
Detail = Literal["full", "auto", "low"]


class LoadOptions(TypedDict, total=False):
    """Those arguments of `load` that bear on a retriever."""

    precision: Precision | None
    device: str | Sequence[str] | None
    tower_device: str | None
    stages: int | None
    threads: int | None
    revision: str | None
    token: str | None
    offline: bool


class MediaOptions(TypedDict, total=False):
    """How much of a picture or a video the model sees."""

    detail: Detail | None
    max_pixels: int | None
    fps: float | None
    max_frames: int | None


class PromptOptions(MediaOptions, total=False):
    thinking: bool | None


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
    seed: int | None
    stop: str | Sequence[str] | None
