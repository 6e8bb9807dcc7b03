"""Compile a checkpoint: its graphs, its text files and the manifest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from foveal import manifest
from foveal.buckets import Buckets
from foveal.checkpoint import text
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.tensors import Tensors
from foveal.checksums import hash_file, remember
from foveal.compiler.genai.files import Genai
from foveal.compiler.graphs import write_graphs
from foveal.compiler.outcome import Outcome
from foveal.compiler.recipe import Recipe
from foveal.compiler.staging import scratch_beside, staged
from foveal.errors import FovealError, ModelError
from foveal.families.family import Blueprint, Family
from foveal.families.registry import family_of
from foveal.graph.rounded import Rounded
from foveal.options import Precision
from foveal.progress import log
from foveal.prompt.tokenizer import required_id


@dataclass(frozen=True)
class CalibrationJob:
    blueprint: Blueprint
    tensors: Tensors
    precision: Precision
    plain_folder: Path  # the same model for the CPU, without calibration
    scratch: Path  # a directory that lasts until the folder is written


# Calibration runs the model, which the compiler cannot do. So whoever asks for it supplies it.
Calibrator = Callable[[CalibrationJob], Mapping[str, Rounded]]


def compile_folder(
    checkpoint: Checkpoint, folder: Path, recipe: Recipe, calibrator: Calibrator | None = None
) -> None:
    precision, target = recipe.precision, recipe.target
    if "cuda" in recipe.placement.devices and precision == "f32":
        raise FovealError("ONNX Runtime has no f32 attention on CUDA. Choose f16, int8 or int4, or the CPU.")
    # Whatever can be refused without the weights is refused before they are downloaded.
    quantisation, family = recipe.quantisation_of(checkpoint), family_of(checkpoint)
    blueprint = _blueprint(family, checkpoint, recipe)
    genai = Genai.of(family, blueprint) if target == "genai" else None
    blueprint = genai.blueprint if genai else blueprint
    generation = text.read_generation(checkpoint)
    template = blueprint.text.template or text.read_chat_template(checkpoint)
    if template is None and not blueprint.retrieval:
        log.warning("%s has no chat template, so it will continue a prompt as plain text.", checkpoint.name)
    own_tokenizer, split_rule = blueprint.text.tokenizer, blueprint.text.split_rule
    tokenizer = own_tokenizer() if own_tokenizer else text.read_tokenizer(checkpoint, split_rule)
    own_stops = (required_id(tokenizer, token) for token in blueprint.text.stops)
    stops = tuple(dict.fromkeys([*generation.stop_token_ids, *own_stops]))
    if genai:
        genai.add_tokens(tokenizer)

    with staged(folder) as draft:
        (draft / manifest.TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
        if not genai:
            del tokenizer  # a large one takes over 100 MB
        log.info("%s the weights of %s", "Fetching" if checkpoint.repository else "Reading", checkpoint.name)
        shards, adapter = checkpoint.shards(), checkpoint.adapter()
        if family.retriever and not genai:  # only the weights tell for sure whether it is one, and how wide
            blueprint = _blueprint(family, checkpoint, recipe)
        if recipe.buckets:
            recipe = replace(recipe, buckets=_buckets(recipe.buckets, blueprint))
        tensors = Tensors(shards, blueprint.naming, adapter, quantisation)
        rounded: Mapping[str, Rounded] = {}
        if recipe.calibrate:
            assert calibrator is not None
            scratch = scratch_beside(draft)
            compile_folder(checkpoint, plain := scratch / "plain", Recipe(precision, hico=False))
            rounded = calibrator(CalibrationJob(blueprint, tensors, precision, plain, scratch))
        log.info("Compiling to %s for %s", precision, target)
        written = write_graphs(blueprint, tensors, draft, recipe, rounded)
        if genai:
            genai.write(draft, checkpoint, tokenizer, stops, generation.sampling)
        if template is not None and not blueprint.retrieval:
            (draft / manifest.CHAT_TEMPLATE).write_text(template, encoding="utf-8", newline="\n")
        files = sorted(draft.iterdir())
        hashed = {path.name: hash_file(path) for path in files}
        manifest.Manifest(
            format=max(blueprint.oldest_format, _oldest_format(blueprint, recipe, written.outcome)),
            edition=manifest.EDITION,
            source=checkpoint.name,
            revision=checkpoint.revision,
            base=checkpoint.base.name if checkpoint.base and checkpoint.base_is_chosen else None,
            family=family.name,
            precision=precision,
            calibrated=recipe.calibrate,
            quantisation=written.outcome.facts() if written.outcome else None,
            target=target,
            parameters=tensors.parameters,
            **blueprint.manifest_fields(),
            special_tokens=text.read_special_tokens(checkpoint),
            stop_token_ids=stops,
            sampling=generation.sampling,
            files={path.name: path.stat().st_size for path in files},
            fingerprint=written.fingerprint,
            checksums={name: each.checksum for name, each in hashed.items()},
            placement=recipe.placement,
            buckets=recipe.buckets,
            graphs=written.settings,
        ).write(draft)
    remember(folder, hashed)  # so the first load does not hash them again


def _blueprint(family: Family, checkpoint: Checkpoint, recipe: Recipe) -> Blueprint:
    blueprint = recipe.applied_to(family.read(checkpoint))
    if recipe.buckets and blueprint.shape.is_recurrent:
        raise ModelError(
            f"{checkpoint.name} has recurrent layers, which Foveal cannot compile with fixed shapes. "
            "So it cannot use the static target, OpenVINO or QNN. Run it on the CPU or on CUDA."
        )
    if (part := blueprint.decoder.special_part) and (recipe.buckets or recipe.target == "genai"):
        target = "fixed shapes, which OpenVINO and QNN need" if recipe.buckets else "onnxruntime-genai"
        raise ModelError(
            f"{checkpoint.name} has {part}, and Foveal cannot compile that for {target}. "
            "Run it on the CPU or on CUDA."
        )
    if blueprint.retrieval and recipe.target == "genai":
        raise ModelError("onnxruntime-genai generates text, and this is a retriever. Choose another target.")
    if blueprint.retrieval and recipe.buckets and "batch_sizes" in recipe.buckets.model_fields_set:
        raise ModelError("A retriever has no decode steps. Leave --batch-sizes out.")
    return blueprint.in_stages(len(recipe.placement.stages))


def _oldest_format(blueprint: Blueprint, recipe: Recipe, outcome: Outcome | None) -> int:
    """The oldest folder format that supports the model and the options used."""
    if outcome and outcome.kept:  # earlier kernels know no zero points, and rotate every input
        return 5
    if blueprint.decoder.special_part or (blueprint.retrieval and blueprint.retrieval.pooled):
        return 5
    if blueprint.shape.is_recurrent:
        return 4
    if blueprint.retrieval:
        return 3
    return 1 if recipe.plain and not recipe.buckets else 2


def _buckets(asked: Buckets, blueprint: Blueprint) -> Buckets:
    buckets = asked.within(blueprint.decoder.context)
    return buckets.model_copy(update={"batch_sizes": (1,)}) if blueprint.retrieval else buckets
