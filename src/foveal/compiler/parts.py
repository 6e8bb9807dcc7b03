"""The parts of a model that each have weights of their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from foveal import manifest
from foveal.compiler.recipe import Recipe
from foveal.families.family import Blueprint
from foveal.graph.builder import Graph
from foveal.layers.decoder import decoder, logits_head, no_head, vectors_head
from foveal.layers.embedding import embedding
from foveal.options import Form


@dataclass(frozen=True)
class Part:
    file: str
    form: Form
    build: Callable[[Graph], None]
    stage: int = 0


def parts(blueprint: Blueprint, recipe: Recipe) -> Iterator[Part]:
    config, names, shape, forms = blueprint.decoder, blueprint.names, blueprint.shape, recipe.forms
    if not blueprint.text_only:
        if blueprint.vision:
            yield Part(manifest.VISION, forms[-1], blueprint.vision.build)
        yield Part(manifest.EMBEDDING, forms[0], partial(embedding, config=config, names=names))
    last = partial(vectors_head, width=shape.vector_width) if shape.vector_width else logits_head
    whole = partial(decoder, config=config, names=names, with_states=bool(shape.vector_width))
    for index, layers in enumerate(shape.stages):
        head = last if layers.stop == config.layers else no_head
        from_ids = blueprint.text_only and index == 0
        build = partial(whole, head=head, layers=layers, from_ids=from_ids)
        yield Part(manifest.stage_file(index), forms[shape.place_of(layers.start)], build, index)
    for extra in blueprint.prefill.graphs(config, names) if blueprint.prefill else ():
        yield Part(extra.file, forms[shape.place_of(extra.layer)], extra.build)
