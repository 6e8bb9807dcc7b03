"""A model's graphs: sketched with no weights, or written with them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from foveal import manifest
from foveal.checkpoint.tensors import Tensors
from foveal.families.family import Blueprint
from foveal.graph.builder import Graph, data_file
from foveal.graph.data import writing_all
from foveal.layers.decoder import decoder, logits_head, no_head
from foveal.layers.embedding import embedding
from foveal.layers.ranking import ranking
from foveal.options import Device, Precision
from foveal.progress import bar


def sketch_graphs(
    blueprint: Blueprint, tensors: Tensors, precision: Precision, device: Device
) -> dict[str, int]:
    """Each data file's size."""
    graphs = _built(blueprint, tensors, Path(), precision, device)
    return {data_file(Path(name)).name: graph.data_bytes for name, graph in graphs.items()}


def write_graphs(
    blueprint: Blueprint, tensors: Tensors, folder: Path, precision: Precision, device: Device
) -> str:
    """Returns the fingerprint of the weights, which is hashed meanwhile."""
    graphs = _built(blueprint, tensors, folder, precision, device).values()
    pending = [each for graph in graphs for each in graph.pending]
    with (
        bar("Compiling", sum(graph.data_bytes for graph in graphs)) as progress,
        writing_all(pending, progress.update),
    ):
        fingerprint = tensors.fingerprint()
    for graph in graphs:
        graph.save()
    return fingerprint


def _built(
    blueprint: Blueprint, tensors: Tensors, folder: Path, precision: Precision, device: Device
) -> dict[str, Graph]:
    """Accounts for every tensor, and reads none. So one that is missing or misshapen is found at once."""
    graphs = {}
    if blueprint.text_only and blueprint.vision:
        blueprint.vision.build(Graph(folder / manifest.VISION, tensors, precision, device))
        tensors.skip_taken()
    for name, build in _builders(blueprint).items():
        graphs[name] = Graph(folder / name, tensors, precision, device)
        build(graphs[name])
    tensors.check_all_taken()
    return graphs


def _builders(blueprint: Blueprint) -> dict[str, Callable[[Graph], None]]:
    config, names = blueprint.decoder, blueprint.names
    if blueprint.text_only:
        return {
            manifest.DECODER: partial(decoder, config=config, names=names, head=logits_head, from_ids=True)
        }
    builders: dict[str, Callable[[Graph], None]] = {
        **({} if blueprint.vision is None else {manifest.VISION: blueprint.vision.build}),
        manifest.EMBEDDING: partial(embedding, config=config, names=names),
    }
    for index, layers in enumerate(blueprint.shape.stages):
        head = logits_head if layers.stop == config.layers else no_head
        builders[manifest.stage_file(index)] = partial(
            decoder, config=config, names=names, head=head, layers=layers
        )
    for drop in config.drops:
        if drop.by_attention:
            builders[manifest.ranking_file(drop)] = partial(
                ranking, config=config, names=names, layer=drop.layer
            )
    return builders
