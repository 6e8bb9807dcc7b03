"""From a hub id, a checkpoint directory or a compiled folder to a model."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

# Deep inside the imports below, NumPy takes twice as long to import: CPython keeps mapping and unmapping
# a new part of its frame stack.
import numpy  # noqa: F401

from foveal.allocator import release_freed
from foveal.api.choices import check_choices, placed_folder, recipe_for, started
from foveal.api.collector import collection_paused
from foveal.api.settings import ExportSettings, LoadSettings
from foveal.buckets import Buckets
from foveal.compiler.recipe import Recipe
from foveal.errors import ModelError, RequestError
from foveal.frontend.validation import checked, stated
from foveal.manifest import is_folder, read_whole_folder
from foveal.options import DEFAULT_CACHE_MB, DEFAULT_MAX_BATCH, DEFAULT_MODEL, Precision, Target
from foveal.paths import is_directory, user_path
from foveal.placement import Places
from foveal.progress import log
from foveal.runtime.graphs import Graphs
from foveal.runtime.threads import begin

Sizes = Sequence[int] | str  # a string lists them with commas

if TYPE_CHECKING:
    from foveal.api.model import Model
    from foveal.checkpoint.source import Checkpoint
    from foveal.compiler.folder import CalibrationJob
    from foveal.frontend.frontend import Frontend
    from foveal.graph.rounded import Rounded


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
    calibrate: bool | None = None,
    prompt_lookup: bool | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> "Model":
    """Load a hub id, a checkpoint directory or a Foveal folder. A checkpoint is compiled on first use.

    `precision` is the type of the weights, and `threads` is the number of CPU threads.
    `device` runs the model, and `tower_device` runs its vision encoder if that should be elsewhere.
    `stages` splits the decoder into a pipeline, and `device` can list a device for each, as in "cuda:0,cpu".
    `max_batch` is the most requests that are decoded together.
    `cache_mb` limits the memory for cached prompt prefixes and encoded images.
    `context` lowers the limit on the tokens of a prompt and its answer together.
    `hico` turns VideoChat-Flash's compression of visual tokens on or off.
    `calibrate` quantises to int4 or int8 more accurately, using text that the model generates. It is slow.
    `prompt_lookup` is speculative decoding from the prompt. It is on wherever the output stays the same.
    `base` is the checkpoint that a LoRA adapter is merged into, in place of the one that the adapter names.
    `revision`, `token` and `offline` control the download from the Hugging Face Hub.
    """
    return load_model(checked(LoadSettings, locals()))  # here, those are the arguments and nothing else


def load_model(settings: LoadSettings) -> "Model":
    start = time.perf_counter()
    folder = prepared(settings)
    manifest = read_whole_folder(folder)
    tokens = settings.usable_context(manifest.context)
    if settings.prompt_lookup and manifest.buckets:
        raise RequestError(
            "A folder exported with --target static decodes one token at a time, so it cannot use prompt "
            "lookup. Leave --prompt-lookup out."
        )
    backends = started(placed_folder(folder, manifest, settings.placement), settings.threads)
    if manifest.precision == "f32" and (narrow := [each.name for each in backends if each.in_f16]):
        log.warning("The weights are in f32, but this device (%s) computes in f16.", narrow[0])
    slots = 1 if manifest.retrieval else settings.max_batch  # only answers run side by side
    place = folder.absolute()

    def open_again() -> Graphs:  # a forked child calls this, at any later time
        if read_whole_folder(place) != manifest:
            raise ModelError(f"{place} has been replaced since the model was loaded. Load it again.")
        return Graphs(place, manifest, backends, slots, tokens)

    # ONNX Runtime opens a graph without the GIL, so meanwhile this thread imports the rest of Foveal and
    # reads the tokenizer. Other devices stay on this thread, where Ctrl-C can stop a long compilation.
    on_cpu = all(each.name == "cpu" for each in backends)
    first_opening = partial(Graphs, place, manifest, backends, slots, tokens)
    with begin(first_opening, on_thread=on_cpu) as graphs, collection_paused():
        from foveal.api.model import Model
        from foveal.engine.engine import Engine
        from foveal.frontend.frontend import Frontend
        from foveal.frontend.prompt_files import read_prompt_builder

        prompts = read_prompt_builder(folder, manifest, tokens)
    release_freed()  # parsing the tokenizer takes twice the memory that it keeps
    engine = Engine(
        graphs.result(), open_again, cache_bytes=settings.cache_mb << 20, prompt_lookup=settings.prompt_lookup
    )
    frontend = Frontend(engine, manifest, prompts, time.perf_counter() - start, settings.context is not None)
    portable = _for_another_process(settings, manifest.revision)
    return Model(frontend, portable, partial(_load_again, portable, manifest.identity))


def _for_another_process(settings: LoadSettings, revision: str | None) -> LoadSettings:
    """Settings that find the same model from anywhere. The token is a secret, and is left out."""
    return settings.model_copy(
        update={
            "model": full_name(settings.model),
            "base": full_name(settings.base) if settings.base else None,
            "revision": None if is_directory(user_path(settings.model)) else revision,
            "token": None,
        }
    )


def _load_again(settings: LoadSettings, identity: str) -> "Model":
    """Unpickle a model."""
    from foveal.api.model import frontend_of

    model = load_model(settings)
    if frontend_of(model).manifest.identity != identity:
        raise ModelError(
            f"{settings.model} has other weights than when it was pickled. Load it again with foveal.load."
        )
    return model


def full_name(model: str | os.PathLike[str]) -> str:
    """A directory's absolute path, or else the hub id as it is."""
    path = user_path(model)
    return str(path.resolve()) if is_directory(path) else os.fspath(model)


def located(settings: LoadSettings) -> "Checkpoint":
    from foveal.checkpoint.source import locate  # a compiled folder needs no hub client

    return locate(
        os.fspath(settings.model),
        revision=settings.revision,
        token=settings.token,
        offline=settings.offline,
        base=settings.base,
    )


def prepared(settings: LoadSettings) -> Path:
    """The folder to load: the model itself if it is one, or else its compiled form."""
    folder = user_path(settings.model)
    if is_folder(folder):
        manifest = read_whole_folder(folder)
        check_choices(folder, manifest, settings)
        placed_folder(folder, manifest, settings.placement)
        return folder

    from foveal.compiler.cache import compiled

    recipe = recipe_for(settings)
    started(recipe.placement, threads=1)  # an absent device is reported before any download
    checkpoint = located(settings)
    return compiled(checkpoint, suited(recipe, settings, checkpoint), partial(_calibrate, settings.threads))


def suited(recipe: Recipe, settings: LoadSettings, checkpoint: "Checkpoint") -> Recipe:
    """On CUDA a quantised checkpoint defaults to int8, as f16 would take up to four times its memory.

    That is the CPU's default already. It keeps 4-bit codes where it can, and rounds nothing below 8 bits.
    """
    if settings.precision is None and recipe.placement.devices[0] == "cuda" and checkpoint.quantisation():
        return replace(recipe, precision="int8")
    return recipe


def _calibrate(threads: int | None, job: "CalibrationJob") -> Mapping[str, "Rounded"]:
    from foveal.api.model import frontend_of
    from foveal.calibration.calibrator import calibrate  # it imports the graph libraries

    def open_folder(folder: Path, max_batch: int) -> "Frontend":
        return frontend_of(load(folder, threads=threads, max_batch=max_batch))

    return calibrate(job, open_folder, threads)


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
    calibrate: bool | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Path:
    """Compile a hub id or a checkpoint directory into `folder`, and return its path.

    `target` is the runtime to compile for. The default is the one that `device` needs, or else "cpu".
    The device does not have to be on this machine.
    `vision_buckets`, `context_buckets`, `batch_sizes` and `prefill_chunk` set the shapes of target "static".
    With `text_only`, the folder holds the decoder alone, and its graph takes `input_ids`.
    `calibrate` quantises to int4 or int8 more accurately, using text that the model generates. It is slow.
    `base` is the checkpoint that a LoRA adapter is merged into, in place of the one that the adapter names.
    """
    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    settings = checked(
        ExportSettings,
        {"model": source, "base": base, "revision": revision, "token": token, "offline": offline}
        | {"precision": precision, "target": target, "hico": hico, "text_only": text_only}
        | {"device": device, "tower_device": tower_device, "stages": stages, "calibrate": calibrate},
    )
    shapes = {"vision_buckets": vision_buckets, "context_buckets": context_buckets}
    buckets = checked(Buckets, stated({**shapes, "batch_sizes": batch_sizes, "prefill_chunk": prefill_chunk}))
    recipe = recipe_for(settings, settings.target, text_only=settings.text_only, buckets=buckets)
    if is_folder(user_path(source)):
        raise ModelError(f"{source} is already compiled. Export from its checkpoint, or copy the folder.")
    checkpoint = located(settings)
    compile_folder(
        checkpoint, user_path(folder), suited(recipe, settings, checkpoint), partial(_calibrate, None)
    )
    return user_path(folder)
