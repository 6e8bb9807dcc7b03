"""From a hub id, a checkpoint directory or a compiled folder to a model."""

import os
import time
from pathlib import Path

from foveal.api.model import Model
from foveal.api.settings import ExportSettings, LoadSettings, checked, usable_context
from foveal.engine.engine import Engine
from foveal.errors import ModelError
from foveal.manifest import Manifest, is_folder, read_whole_folder, user_path
from foveal.options import (
    DEFAULT_CACHE_MB,
    DEFAULT_MAX_BATCH,
    DEFAULT_MODEL,
    DEVICES,
    Device,
    Precision,
    Target,
)
from foveal.runtime.devices import BACKENDS
from foveal.runtime.graphs import Graphs

DEFAULT_PRECISION: dict[Device, Precision] = {"cpu": "int8", "cuda": "f16"}


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    precision: Precision | None = None,
    device: Device | None = None,
    threads: int | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    cache_mb: int = DEFAULT_CACHE_MB,
    context: int | None = None,
    hico: bool | None = None,
    prompt_lookup: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Model:
    """Load a hub id, a checkpoint directory or a Foveal folder. A checkpoint is compiled on first use.

    `max_batch` requests decode together, and `cache_mb` bounds the prefix and vision caches.
    `context` lowers the most tokens that a prompt and its answer may have.
    `hico` turns VideoChat-Flash's compression of visual tokens on or off.
    `prompt_lookup` guesses ahead where an answer repeats its input. It is on wherever that is exact.
    """
    started = time.perf_counter()
    choices = {"precision": precision, "device": device, "threads": threads, "hico": hico}
    choices |= {"max_batch": max_batch, "cache_mb": cache_mb, "prompt_lookup": prompt_lookup}
    settings = checked(LoadSettings, choices)
    folder = prepare(
        model, precision=precision, device=device, hico=hico, revision=revision, token=token, offline=offline
    )
    manifest = read_whole_folder(folder)
    context = usable_context(context, manifest.decoder.context)
    backend = BACKENDS[manifest.device](settings.threads)
    graphs = Graphs(folder, manifest, backend, slots=settings.max_batch)
    engine = Engine(
        graphs,
        chunk=backend.prefill_chunk,
        cache_bytes=settings.cache_mb << 20,
        prompt_lookup=graphs.rounds_alike if prompt_lookup is None else prompt_lookup,
    )
    return Model(folder, manifest, engine, context, started)


def prepare(
    model: str | os.PathLike[str],
    *,
    precision: Precision | None,
    device: Device | None = None,
    hico: bool | None = None,
    revision: str | None,
    token: str | None,
    offline: bool,
) -> Path:
    """The folder to load: `model` itself, or its compiled form."""
    folder = user_path(model)
    if is_folder(folder):
        check_choices(folder, read_whole_folder(folder), precision, device, hico, revision)
        return folder

    from foveal.checkpoint.source import locate  # a compiled folder needs no hub client
    from foveal.compiler.cache import compiled

    target = BACKENDS[device or "cpu"](threads=1).name  # an absent device is reported before any download
    checkpoint = locate(os.fspath(model), revision=revision, token=token, offline=offline)
    return compiled(checkpoint, precision or DEFAULT_PRECISION[target], target, hico=hico)


def export(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    precision: Precision | None = None,
    target: Target = "cpu",
    text_only: bool = False,
    hico: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Path:
    """Compile a hub id or a checkpoint directory into `folder`, and return its path.

    With `text_only`, the folder holds the decoder alone, and its graph takes `input_ids`.
    """
    from foveal.checkpoint.source import locate
    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    checked(ExportSettings, {"precision": precision, "target": target, "hico": hico, "text_only": text_only})
    if is_folder(user_path(source)):
        raise ModelError(f"{source} is already compiled. Export from its checkpoint, or copy the folder.")
    checkpoint = locate(os.fspath(source), revision=revision, token=token, offline=offline)
    precision = precision or DEFAULT_PRECISION[DEVICES[target]]
    compile_folder(checkpoint, user_path(folder), precision, target, hico=hico, text_only=text_only)
    return user_path(folder)


def check_choices(
    folder: Path,
    manifest: Manifest,
    precision: Precision | None,
    device: Device | None,
    hico: bool | None,
    revision: str | None,
) -> None:
    for name, asked, held in (
        ("precision", precision, manifest.precision),
        ("device", device, manifest.device),
        ("hico", hico, bool(manifest.decoder.drops)),
        ("revision", revision, manifest.revision),
    ):
        if asked not in (None, held):
            raise ModelError(
                f"{folder} was compiled for {name} {held}, not {asked}. "
                f"Leave the {name} out, or export its checkpoint again."
            )
