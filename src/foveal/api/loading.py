"""From a hub id, a checkpoint directory or a compiled folder to a model."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.api.choices import check_choices, placed_folder, recipe_for, started
from foveal.api.model import Model
from foveal.api.settings import ExportSettings, LoadSettings, checked, stated, usable_context
from foveal.buckets import Buckets
from foveal.engine.engine import Engine
from foveal.errors import ModelError, RequestError
from foveal.manifest import is_folder, read_whole_folder
from foveal.options import DEFAULT_CACHE_MB, DEFAULT_MAX_BATCH, DEFAULT_MODEL, Precision, Target
from foveal.paths import is_directory, user_path
from foveal.placement import PlacementOptions, Places
from foveal.progress import log
from foveal.runtime.graphs import Graphs

Sizes = Sequence[int] | str  # a string lists them with commas

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    precision: Precision | None = None,
    device: Places | None = None,
    tower_device: str | None = None,
    stages: int | None = None,
    threads: int | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    cache_mb: int = DEFAULT_CACHE_MB,
    context: int | None = None,
    hico: bool | None = None,
    prompt_lookup: bool | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Model:
    """Load a hub id, a checkpoint directory or a Foveal folder. A checkpoint is compiled on first use.

    `stages` cuts the decoder into a pipeline, and `device` can list one for each, such as "cuda:0,cpu".
    `max_batch` requests decode together, and `cache_mb` bounds the prefix and vision caches.
    `context` lowers the most tokens that a prompt and its answer may have.
    `hico` turns VideoChat-Flash's compression of visual tokens on or off.
    `prompt_lookup` guesses ahead where an answer repeats its input. It is on wherever that is exact.
    `base` is the checkpoint that a LoRA adapter is merged into, in place of the one that the adapter names.
    """
    start = time.perf_counter()
    choices = {"precision": precision, "threads": threads, "hico": hico}
    choices |= {"max_batch": max_batch, "cache_mb": cache_mb, "prompt_lookup": prompt_lookup}
    settings, requested = checked(LoadSettings, choices), PlacementOptions.parse(device, tower_device, stages)
    folder = prepare(
        model,
        requested,
        precision=precision,
        hico=hico,
        base=base,
        revision=revision,
        token=token,
        offline=offline,
    )
    manifest = read_whole_folder(folder)
    tokens = usable_context(context, manifest.context)
    if prompt_lookup and manifest.buckets:
        raise RequestError("A static folder decodes one token at a time, so it has no prompt lookup.")
    backends = started(placed_folder(folder, manifest, requested), settings.threads)
    if manifest.precision == "f32" and (narrow := [each.name for each in backends if each.in_f16]):
        log.warning("The weights are in f32, but this device (%s) computes in f16.", narrow[0])
    slots = 1 if manifest.retrieval else settings.max_batch  # only answers run side by side
    place = folder.absolute()

    def open_graphs() -> Graphs:  # a forked child calls this again, at any later time
        if read_whole_folder(place) != manifest:
            raise ModelError(f"{place} has been replaced since the model was loaded. Load it again.")
        return Graphs(place, manifest, backends, slots, tokens)

    engine = Engine(open_graphs, cache_bytes=settings.cache_mb << 20, prompt_lookup=prompt_lookup)
    # What another process needs to load the same model. The token is a secret, and is left out.
    arguments: dict[str, Any] = {
        **choices,
        "model": full_name(model),
        "base": full_name(base) if base else None,
    }
    arguments |= {"device": device, "tower_device": tower_device, "stages": stages, "context": context}
    arguments |= {
        "revision": None if is_directory(user_path(model)) else manifest.revision,
        "offline": offline,
    }
    return Model(
        folder, manifest, engine, arguments, start, partial(_load_again, arguments, manifest.identity)
    )


def _load_again(arguments: Mapping[str, Any], identity: str) -> Model:
    """Unpickles a model."""
    model = load(**arguments)
    if model._manifest.identity != identity:
        raise ModelError(f"{arguments['model']} has other weights than when it was pickled. Load it anew.")
    return model


def full_name(model: str | os.PathLike[str]) -> str:
    """By which another process finds it."""
    path = user_path(model)
    return str(path.resolve()) if is_directory(path) else os.fspath(model)


def placement_options_in(loading: Mapping[str, Any]) -> PlacementOptions:
    return PlacementOptions.parse(*map(loading.get, ("device", "tower_device", "stages")))


def located(loading: Mapping[str, Any]) -> "Checkpoint":
    from foveal.checkpoint.source import locate  # a compiled folder needs no hub client

    choices = {name: loading[name] for name in ("revision", "token", "offline")}
    return locate(loading["model"], **choices, base=loading.get("base"))


def prepared(loading: Mapping[str, Any]) -> Path:
    """`prepare`, from the arguments of `load`."""
    names = ("precision", "hico", "base", "revision", "token")
    choices: dict[str, Any] = {name: loading.get(name) for name in names}
    checked(ExportSettings, {"precision": choices["precision"]})
    return prepare(
        loading["model"], placement_options_in(loading), **choices, offline=loading.get("offline", False)
    )


def prepare(
    model: str | os.PathLike[str],
    requested: PlacementOptions,
    *,
    precision: Precision | None,
    hico: bool | None,
    base: str | os.PathLike[str] | None,
    revision: str | None,
    token: str | None,
    offline: bool,
) -> Path:
    """The folder to load: `model` itself, or its compiled form."""
    folder = user_path(model)
    if is_folder(folder):
        manifest = read_whole_folder(folder)
        check_choices(folder, manifest, precision, hico, revision, base)
        placed_folder(folder, manifest, requested)
        return folder

    from foveal.checkpoint.source import locate  # a compiled folder needs no hub client
    from foveal.compiler.cache import compiled

    recipe = recipe_for(requested, None, precision, hico=hico)
    started(recipe.placement, threads=1)  # an absent device is reported before any download
    checkpoint = locate(os.fspath(model), revision=revision, token=token, offline=offline, base=base)
    return compiled(checkpoint, recipe)


def export(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    precision: Precision | None = None,
    target: Target | None = None,
    device: Places | None = None,
    tower_device: str | None = None,
    stages: int | None = None,
    vision_buckets: Sizes | None = None,
    context_buckets: Sizes | None = None,
    batch_sizes: Sizes | None = None,
    prefill_chunk: int | None = None,
    text_only: bool = False,
    hico: bool | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Path:
    """Compile a hub id or a checkpoint directory into `folder`, and return its path.

    The `target` is by default the one that the devices need, or else "cpu". They need not be present.
    The buckets, `batch_sizes` and `prefill_chunk` are the fixed shapes of the target "static".
    With `text_only`, the folder holds the decoder alone, and its graph takes `input_ids`.
    `base` is the checkpoint that a LoRA adapter is merged into, in place of the one that the adapter names.
    """
    from foveal.checkpoint.source import locate
    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    checked(ExportSettings, {"precision": precision, "target": target, "hico": hico, "text_only": text_only})
    shapes = {"vision_buckets": vision_buckets, "context_buckets": context_buckets}
    buckets = checked(Buckets, stated({**shapes, "batch_sizes": batch_sizes, "prefill_chunk": prefill_chunk}))
    requested = PlacementOptions.parse(device, tower_device, stages)
    recipe = recipe_for(requested, target, precision, hico=hico, text_only=text_only, buckets=buckets)
    if is_folder(user_path(source)):
        raise ModelError(f"{source} is already compiled. Export from its checkpoint, or copy the folder.")
    checkpoint = locate(os.fspath(source), revision=revision, token=token, offline=offline, base=base)
    compile_folder(checkpoint, user_path(folder), recipe)
    return user_path(folder)
