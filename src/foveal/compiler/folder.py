"""Compile a checkpoint: its graphs, its text files and the manifest."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from foveal import manifest
from foveal.checkpoint import text
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.tensors import Tensors
from foveal.compiler.staging import staged
from foveal.errors import FovealError, ModelError
from foveal.families.family import Blueprint
from foveal.families.registry import family_of
from foveal.graph.builder import Graph
from foveal.layers.decoder import decoder, logits_head
from foveal.layers.embedding import embedding
from foveal.options import Precision, Target
from foveal.progress import bar, log


def compile_folder(checkpoint: Checkpoint, folder: Path, precision: Precision, target: Target) -> None:
    if target == "cuda" and precision == "f32":
        raise FovealError("ONNX Runtime has no f32 attention on CUDA. Choose f16, int8 or int4, or the CPU.")
    # Whatever can be refused without the weights is refused before they are downloaded.
    family = family_of(checkpoint)
    if "quantization_config" in checkpoint.json("config.json"):
        raise ModelError(
            f"{checkpoint.name} is already quantised. Give the checkpoint that it was made from."
        )
    blueprint = family.read(checkpoint)
    generation = text.read_generation(checkpoint)
    template = text.read_chat_template(checkpoint)
    tokenizer = text.read_tokenizer(checkpoint)

    with staged(folder) as draft:
        log.info("%s the weights of %s", "Fetching" if checkpoint.repository else "Reading", checkpoint.name)
        tensors = Tensors(checkpoint.shards())
        log.info("Compiling %s parameters to %s for %s", f"{tensors.parameters:,}", precision, target)
        _write_graphs(blueprint, tensors, draft, precision, target)
        (draft / manifest.TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
        if template is not None:
            (draft / manifest.CHAT_TEMPLATE).write_text(template, encoding="utf-8")
        manifest.Manifest(
            format=manifest.FORMAT,
            source=checkpoint.name,
            revision=checkpoint.revision,
            family=family.name,
            precision=precision,
            target=target,
            parameters=tensors.parameters,
            **blueprint.manifest_fields(),
            special_tokens=text.read_special_tokens(checkpoint),
            stop_token_ids=generation.stop_token_ids,
            sampling=generation.sampling,
            files={path.name: path.stat().st_size for path in sorted(draft.iterdir())},
        ).write(draft)


def _write_graphs(
    blueprint: Blueprint, tensors: Tensors, draft: Path, precision: Precision, target: Target
) -> None:
    config, names = blueprint.decoder, blueprint.names
    builders: dict[str, Callable[[Graph], None] | None] = {
        manifest.VISION: blueprint.build_vision,
        manifest.EMBEDDING: partial(embedding, config=config, names=names),
        manifest.DECODER: partial(decoder, config=config, names=names, head=logits_head),
    }
    with bar("Compiling", tensors.parameters) as progress:
        # A tied table, and the weights that get balanced, are read twice.
        tensors.on_read = lambda values: progress.update(min(values, tensors.parameters - progress.n))
        for name, build in builders.items():
            if build is not None:
                with (draft / f"{name}.data").open("wb") as data:
                    graph = Graph(draft / name, data, tensors, precision, target)
                    build(graph)
                    graph.save()
    tensors.check_all_taken()
