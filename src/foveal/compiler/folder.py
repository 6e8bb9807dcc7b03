"""Compile a checkpoint: its graphs, its text files and the manifest."""

from dataclasses import replace
from pathlib import Path

from foveal import manifest
from foveal.checkpoint import text
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.tensors import Tensors
from foveal.compiler.genai.files import Genai
from foveal.compiler.graphs import write_graphs
from foveal.compiler.recipe import Recipe
from foveal.compiler.staging import staged
from foveal.errors import FovealError, ModelError
from foveal.families.registry import family_of
from foveal.progress import log
from foveal.prompt.tokenizer import required_id


def compile_folder(checkpoint: Checkpoint, folder: Path, recipe: Recipe) -> None:
    precision, target = recipe.precision, recipe.target
    if "cuda" in recipe.placement.devices and precision == "f32":
        raise FovealError("ONNX Runtime has no f32 attention on CUDA. Choose f16, int8 or int4, or the CPU.")
    # Whatever can be refused without the weights is refused before they are downloaded.
    family = family_of(checkpoint)
    if "quantization_config" in checkpoint.json("config.json"):
        raise ModelError(
            f"{checkpoint.name} is already quantised. Give the checkpoint that it was made from."
        )
    blueprint = family.read(checkpoint).chosen(hico=recipe.hico, text_only=recipe.text_only)
    blueprint = blueprint.in_stages(len(recipe.placement.stages))
    if recipe.buckets:
        recipe = replace(recipe, buckets=recipe.buckets.within(blueprint.decoder.context))
        if blueprint.decoder.drops:
            raise ModelError(
                "HiCo keeps a share of each prompt's visual tokens, so its shapes are not fixed. "
                "Add --no-hico, or choose another target."
            )
    genai = Genai.of(family, blueprint) if target == "genai" else None
    blueprint = genai.blueprint if genai else blueprint
    generation = text.read_generation(checkpoint)
    template = blueprint.text.template or text.read_chat_template(checkpoint)
    if template is None:
        log.warning("%s has no chat template, so it will continue a prompt as plain text.", checkpoint.name)
    tokenizer = blueprint.text.tokenizer() if blueprint.text.tokenizer else text.read_tokenizer(checkpoint)
    own_stops = (required_id(tokenizer, token) for token in blueprint.text.stops)
    stops = tuple(dict.fromkeys([*generation.stop_token_ids, *own_stops]))
    if genai:
        genai.add_tokens(tokenizer)

    with staged(folder) as draft:
        log.info("%s the weights of %s", "Fetching" if checkpoint.repository else "Reading", checkpoint.name)
        tensors = Tensors(checkpoint.shards(), blueprint.naming, checkpoint.adapter())
        log.info("Compiling to %s for %s", precision, target)
        written = write_graphs(blueprint, tensors, draft, recipe)
        if genai:
            genai.write(draft, checkpoint, tokenizer, stops, generation.sampling)
        (draft / manifest.TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
        if template is not None:
            (draft / manifest.CHAT_TEMPLATE).write_text(template, encoding="utf-8")
        files = sorted(draft.iterdir())
        manifest.Manifest(
            format=1 if recipe.plain and not recipe.buckets else manifest.FORMAT,
            edition=manifest.EDITION,
            source=checkpoint.name,
            revision=checkpoint.revision,
            family=family.name,
            precision=precision,
            target=target,
            parameters=tensors.parameters,
            **blueprint.manifest_fields(),
            special_tokens=text.read_special_tokens(checkpoint),
            stop_token_ids=stops,
            sampling=generation.sampling,
            files={path.name: path.stat().st_size for path in files},
            fingerprint=written.fingerprint,
            checksums={path.name: manifest.checksum(path) for path in files},
            placement=recipe.placement,
            buckets=recipe.buckets,
            graphs=written.settings,
        ).write(draft)
