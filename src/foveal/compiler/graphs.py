"""A model's graphs: sketched with no weights, or written with them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from foveal import manifest
from foveal.checkpoint.tensors import Tensors
from foveal.families.family import Blueprint
from foveal.graph.builder import Graph, data_file
from foveal.layers.decoder import decoder, logits_head, no_head
from foveal.layers.embedding import embedding
from foveal.layers.ranking import ranking
from foveal.options import Device, Precision
from foveal.progress import bar


def sketch_graphs(
    blueprint: Blueprint, tensors: Tensors, precision: Precision, device: Device
) -> dict[str, int]:
    """Build every graph and account for every tensor, reading none. Gives each data file's size."""
    sizes = {}
    if blueprint.text_only and blueprint.vision:
        blueprint.vision.build(Graph(Path(manifest.VISION), None, tensors, precision, device))
        tensors.skip_taken()
    for name, build in _builders(blueprint).items():
        build(graph := Graph(Path(name), None, tensors, precision, device))
        sizes[data_file(Path(name)).name] = graph.data_bytes
    tensors.check_all_taken()
    return sizes


def write_graphs(
    blueprint: Blueprint, tensors: Tensors, folder: Path, precision: Precision, device: Device
) -> None:
    # The sketch finds a missing or misshapen tensor at once, where the real thing could take an hour to.
    total = sum(sketch_graphs(blueprint, tensors, precision, device).values())
    with bar("Compiling", total) as progress:
        for name, build in _builders(blueprint).items():
            with data_file(folder / name).open("wb") as file:

                def write(data: bytes | memoryview) -> None:
                    progress.update(file.write(data))

                build(graph := Graph(folder / name, write, tensors, precision, device))
                graph.save()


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
