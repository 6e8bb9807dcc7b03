"""From a hub id, a checkpoint directory or a compiled folder to a model."""

import os
import time
from pathlib import Path

from foveal.api.model import Model
from foveal.api.settings import ExportSettings, LoadSettings, checked
from foveal.engine.engine import Engine
from foveal.errors import ModelError
from foveal.manifest import Manifest, is_folder, read_whole_folder, user_path
from foveal.options import DEFAULT_CACHE_MB, DEFAULT_MAX_BATCH, DEFAULT_MODEL, Device, Precision, Target
from foveal.runtime.devices import backend_for
from foveal.runtime.graphs import Graphs

_DEFAULT_PRECISION: dict[Target, Precision] = {"cpu": "int8", "cuda": "f16"}


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    precision: Precision | None = None,
    device: Device | None = None,
    threads: int | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    cache_mb: int = DEFAULT_CACHE_MB,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Model:
    """Load a hub id, a checkpoint directory or a Foveal folder. A checkpoint is compiled on first use.

    `max_batch` requests decode together, and `cache_mb` bounds the prefix and vision caches.
    """
    started = time.perf_counter()
    choices = {"precision": precision, "device": device, "threads": threads}
    settings = checked(LoadSettings, choices | {"max_batch": max_batch, "cache_mb": cache_mb})
    folder = user_path(model)
    if is_folder(folder):
        manifest = read_whole_folder(folder)
        _check_choices(folder, manifest, precision, device, revision)
        backend = backend_for(manifest.target, settings.threads)
    else:
        from foveal.checkpoint.source import locate  # a compiled folder needs no hub client
        from foveal.compiler.cache import compiled

        backend = backend_for(device or "cpu", settings.threads)
        checkpoint = locate(os.fspath(model), revision=revision, token=token, offline=offline)
        folder = compiled(checkpoint, precision or _DEFAULT_PRECISION[backend.name], backend.name)
        manifest = read_whole_folder(folder)
    graphs = Graphs(folder, manifest, backend, slots=settings.max_batch)
    engine = Engine(graphs, chunk=backend.prefill_chunk, cache_bytes=settings.cache_mb << 20)
    return Model(folder, manifest, engine, started)


def export(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    precision: Precision | None = None,
    target: Target = "cpu",
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Path:
    """Compile a hub id or a checkpoint directory into `folder`, and return its path."""
    from foveal.checkpoint.source import locate
    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    checked(ExportSettings, {"precision": precision, "target": target})
    if is_folder(user_path(source)):
        raise ModelError(f"{source} is already compiled. Export from its checkpoint, or copy the folder.")
    checkpoint = locate(os.fspath(source), revision=revision, token=token, offline=offline)
    compile_folder(checkpoint, user_path(folder), precision or _DEFAULT_PRECISION[target], target)
    return user_path(folder)


def _check_choices(
    folder: Path, manifest: Manifest, precision: Precision | None, device: Device | None, revision: str | None
) -> None:
    for name, asked, held in (
        ("precision", precision, manifest.precision),
        ("device", device, manifest.target),
        ("revision", revision, manifest.revision),
    ):
        if asked not in (None, held):
            raise ModelError(
                f"{folder} was compiled for {name} {held}, not {asked}. "
                f"Leave the {name} out, or export its checkpoint again."
            )
