"""ONNX Runtime's sessions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from foveal.errors import ModelError
from foveal.runtime.packed import open_packed

# ONNX Runtime's builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

__all__ = ["is_out_of_memory", "loading", "open_on_host", "open_session", "ort", "session_options"]

_FATAL_ONLY = 4  # its errors reach us as exceptions


def session_options(threads: int, *, busy: bool = False) -> Any:
    """A `busy` session is called in a tight loop, so its threads stay awake between runs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.enable_mem_pattern = False  # it keeps a plan for each input shape, and prompts have many
    if not busy:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(graph: Path, options: Any, providers: list[Any] | None = None, **more: Any) -> Any:
    with loading("ONNX Runtime", graph):
        return ort.InferenceSession(graph, options, providers, enable_fallback=False, **more)


def open_on_host(graph: Path, threads: int, *, busy: bool = False, library: Path | None = None) -> Any:
    options = session_options(threads, busy=busy)
    slower = ["SkipLayerNormFusion"]  # see Residual.layer_norm
    opening = partial(open_session, graph, options, ["CPUExecutionProvider"], disabled_optimizers=slower)
    if library is None:
        return opening()
    with loading("ONNX Runtime", library):
        options.register_custom_ops_library(str(library))
    return open_packed(graph, library, threads, opening)


@contextmanager
def loading(runtime: str, file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # their exceptions share no narrower base
        raise ModelError(f"{runtime} cannot load {file}: {error}") from error


def is_out_of_memory(error: Exception) -> bool:
    """ONNX Runtime has no type of exception for that. These are its arena's words, C++'s and CUDA's."""
    phrases = ("Failed to allocate memory", "bad_alloc", "out of memory")
    return isinstance(error, MemoryError) or any(each in str(error) for each in phrases)
