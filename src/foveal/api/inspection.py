"""`foveal inspect`: what a checkpoint or a folder holds, and what it will take."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from foveal.api.choices import check_choices, recipe_for
from foveal.api.loading import located, suited
from foveal.api.peak import measured_peak
from foveal.api.settings import LoadSettings
from foveal.checkpoint.quantised.estimate import EstimatedTensors
from foveal.checkpoint.quantised.settings import Quantisation
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.tensors import AssumedTensors, Tensors
from foveal.errors import RequestError
from foveal.families.family import Blueprint
from foveal.families.registry import family_of, inputs_of
from foveal.manifest import (
    DECODER,
    TUNED_HEAD_STEP,
    DecoderShape,
    TowerShape,
    block_type,
    find_tuned,
    is_folder,
    read_whole_folder,
)
from foveal.notices import warn
from foveal.paths import user_path
from foveal.prompt.builder import LESS_MEDIA
from foveal.prompt.inputs import Inputs
from foveal.prompt.largest import largest_request
from foveal.prompt.messages import Viewing, read_shown
from foveal.prompt.vision_inputs import VisionInputs, required
from foveal.runtime import footprint, kernels
from foveal.runtime.devices import BACKENDS
from foveal.runtime.host import available_bytes

Facts = dict[str, Any]


def describe(loading: LoadSettings, media: Sequence[str], framing: Viewing, *, measure: bool) -> Facts:
    facts, inputs, files = (
        _of_folder(loading) if is_folder(user_path(loading.model)) else _of_checkpoint(loading)
    )
    decoder = DecoderShape.model_validate(facts["decoder"])
    del facts["decoder"]["layer_specs"]  # a count of each kind is easier to read
    mixers = Counter(each.mixer for each in decoder.layer_specs)
    facts["mixers"] = dict(mixers) or {"attention": decoder.layers}
    inputs = None if facts["text_only"] else inputs
    vision = (
        VisionInputs(inputs, decoder.feature_width, facts["source"], facts.get("fingerprint"))
        if inputs
        else None
    )
    context = loading.usable_context(facts.get("context", decoder.context))
    if media:
        facts["media"] = [_of_medium(path, vision, framing, context) for path in media]

    tower = facts["tower"] and TowerShape.model_validate(facts["tower"])
    layouts = largest_request(inputs, framing, context, facts.get("most_patches", math.inf))
    backend = BACKENDS[facts["devices"][0]]
    unfused = np.dtype(block_type(facts["precision"])) if facts.get("buckets") else backend.dtype
    size = (kernels.CACHE_TYPE if facts["kernels"] else unfused).itemsize
    whole, windowed = decoder.token_values * size, decoder.window_values * size
    request = footprint.request_footprint(decoder, tower, backend, whole, context, layouts, windowed)
    if facts["kernels"] and (trial := kernels.trial()):
        facts["kernel_trial_gops"] = dict(trial.rates)
    weights = footprint.weight_bytes(files, facts["precision"], backend.name, decoder)
    parts = {"process": footprint.process_bytes(decoder), "weights": weights, **asdict(request)}
    facts["memory"] = {
        "context": context,
        **{f"{name}_mb": size >> 20 for name, size in parts.items()},
        "estimated_mb": sum(parts.values()) >> 20,
        "available_mb": available_bytes() >> 20 if backend.memory_name == "cpu" else None,
    }
    if measure:
        _check_measurable(facts["memory"])
        facts["memory"]["measured_mb"] = measured_peak(loading, framing) >> 20
    return facts


def _of_folder(loading: LoadSettings) -> tuple[Facts, Inputs | None, dict[str, int]]:
    folder = user_path(loading.model)
    manifest = read_whole_folder(folder)
    check_choices(folder, manifest, loading)
    facts = manifest.model_dump(
        mode="json", exclude={"files", "checksums", "special_tokens", "graphs", "placement"}
    )
    facts |= {
        "devices": manifest.default_placement.devices,
        "context": manifest.context,
        "bytes": sum(manifest.files.values()),
    }
    if manifest.most_patches < math.inf:
        facts["most_patches"] = manifest.most_patches
    first = next((name for name, each in manifest.graphs.items() if each.context), DECODER)
    on_kernels = facts["devices"][0] == "cpu" and find_tuned(folder / first) is not None
    facts["kernels"] = kernels.chosen() if on_kernels else None
    return {"kind": "folder", **facts}, inputs_of(folder, manifest), footprint.loaded_files(manifest)


def _of_checkpoint(loading: LoadSettings) -> tuple[Facts, Inputs | None, dict[str, int]]:
    from foveal.compiler.graphs import sketch  # the graph libraries take a second to import

    checkpoint = located(loading)
    recipe = suited(recipe_for(loading), loading, checkpoint)
    quantisation, family = recipe.quantisation_of(checkpoint), family_of(checkpoint)
    blueprint = recipe.applied_to(family.read(checkpoint))
    tensors = _quantised_tensors(checkpoint, quantisation, blueprint) if quantisation else AssumedTensors()
    sketched = sketch(blueprint, tensors, recipe)
    precision, files = recipe.precision, sketched.files
    heads_fit = all(size % TUNED_HEAD_STEP == 0 for size in blueprint.decoder.head_sizes)
    tunable = precision in ("int8", "int4") and heads_fit
    facts = {
        "kind": "checkpoint",
        "source": checkpoint.name,
        "revision": checkpoint.revision,
        "base": checkpoint.base.name if checkpoint.base and checkpoint.base_is_chosen else None,
        "family": family.name,
        "precision": precision,
        "calibrated": recipe.calibrate,
        "quantisation": sketched.outcome.facts() if sketched.outcome else None,
        "target": recipe.target,
        "devices": recipe.placement.devices,
        "bytes": sum(files.values()),
        "parameters": tensors.parameters,
        **blueprint.manifest_fields(),
        "kernels": kernels.chosen() if tunable else None,
    }
    return facts, blueprint.vision.inputs if blueprint.vision else None, files


def _quantised_tensors(checkpoint: Checkpoint, quantisation: Quantisation, blueprint: Blueprint) -> Tensors:
    """The tensors tell which layers are quantised, and so the sizes. Only an adapter's are downloaded."""
    if checkpoint.has_weights_at_hand():
        return Tensors(checkpoint.shards(), blueprint.naming, checkpoint.adapter(), quantisation)
    return EstimatedTensors(quantisation, blueprint.naming, blueprint.names, checkpoint.adapter())


def _of_medium(path: str, vision: VisionInputs | None, viewing: Viewing, context: int) -> Facts:
    """The facts about one media file. For a document, the grid is that of its first page."""
    layouts = [required(vision).lay_out(each, viewing) for each in read_shown(path, viewing)]
    tokens = sum(each.tokens for each in layouts)
    if tokens > context:  # the count is still the answer that the user came for
        warn(
            f"{path:.200} takes {tokens:,} tokens and the context holds {context:,}, "
            f"so foveal run will refuse it. {LESS_MEDIA}."
        )
    else:
        for layout in layouts:
            for _ in layout.feeds():  # decode it as `run` does, so that both refuse the same files
                pass
    outline = layouts[0].outline
    timing = {"frames": len(outline.times), "duration_s": round(outline.duration, 2)} if outline.times else {}
    return {
        "path": path,
        "kind": outline.kind,
        "visual_tokens": tokens,
        "grid": outline.grid,
        **timing,
        **({"pages": len(layouts)} if len(layouts) > 1 else {}),
    }


def _check_measurable(memory: Facts) -> None:
    if memory["available_mb"] is None or sys.platform != "linux":
        raise RequestError("Foveal measures memory only for the CPU, and on Linux. Leave --measure out.")
    if memory["estimated_mb"] > memory["available_mb"]:
        raise RequestError(
            f"A request of {memory['context']:,} tokens needs about {memory['estimated_mb']:,} MB, and "
            f"{memory['available_mb']:,} MB are free. Lower --context or --max-pixels."
        )
