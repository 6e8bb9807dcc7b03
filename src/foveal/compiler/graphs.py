"""Builds a model's graphs, either without weights to learn their sizes, or with them to write a folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foveal import manifest
from foveal.allocator import release_freed
from foveal.buckets import GraphSettings
from foveal.checkpoint.tensors import Tensors
from foveal.compiler.outcome import Outcome, outcome_of
from foveal.compiler.parts import Part, parts
from foveal.compiler.recipe import Recipe
from foveal.compiler.variants import variants
from foveal.families.family import Blueprint
from foveal.graph.builder import Graph, data_file
from foveal.graph.data import writing_all
from foveal.graph.rounded import Rounded
from foveal.progress import bar


@dataclass(frozen=True)
class Sketch:
    files: dict[str, int]  # the size of each weights file
    outcome: Outcome | None  # for a quantised checkpoint


@dataclass(frozen=True)
class Written:
    outcome: Outcome | None  # for a quantised checkpoint
    fingerprint: str  # of the weights
    settings: dict[str, GraphSettings]  # of each static graph


def sketch(blueprint: Blueprint, tensors: Tensors, recipe: Recipe) -> Sketch:
    """What compiling would give. No weights are read or written."""
    built = _built(blueprint, tensors, Path(), recipe, {})
    files = {data_file(Path(name)).name: graphs[0].data_bytes for name, graphs in built.items()}
    return Sketch(files, outcome_of(tensors, [graphs[0] for graphs in built.values()], recipe.precision))


def write_graphs(
    blueprint: Blueprint, tensors: Tensors, folder: Path, recipe: Recipe, rounded: Mapping[str, Rounded]
) -> Written:
    """`rounded` has the weights that calibration has quantised, by their names."""
    built = _built(blueprint, tensors, folder, recipe, rounded).values()
    if outcome := outcome_of(tensors, [graphs[0] for graphs in built], recipe.precision):
        outcome.report()
    release_freed()  # or what the tokenizer and the files' headers took would add to the threads' chunks
    with (
        bar("Compiling", sum(graphs[0].data_bytes for graphs in built)) as progress,
        writing_all([each for graphs in built for each in graphs[0].pending], progress.update),
    ):
        fingerprint = tensors.fingerprint()  # hashed while the threads write
    every = [graph for graphs in built for graph in graphs]
    for graph in every:
        graph.save()
    settings = {g.path.name: GraphSettings(**g.settings) for g in every if g.static}
    return Written(outcome, fingerprint, settings)


def _built(
    blueprint: Blueprint, tensors: Tensors, folder: Path, recipe: Recipe, rounded: Mapping[str, Rounded]
) -> dict[str, list[Graph]]:
    """Accounts for every tensor without reading any, so a missing or misshapen one is found at once."""
    if blueprint.text_only and blueprint.vision:
        blueprint.vision.build(Graph(folder / manifest.VISION, tensors, recipe.precision, "cpu"))
        tensors.skip_taken()
    built = {
        part.file: _of_part(part, blueprint, tensors, folder, recipe, rounded)
        for part in parts(blueprint, recipe)
    }
    tensors.check_all_taken()
    return built


def _of_part(
    part: Part,
    blueprint: Blueprint,
    tensors: Tensors,
    folder: Path,
    recipe: Recipe,
    rounded: Mapping[str, Rounded],
) -> list[Graph]:
    """The graphs of one part of the model, which share one file of weights."""
    graphs = [
        Graph(
            folder / name,
            tensors,
            recipe.precision,
            part.form,
            weights_of=part.file,
            rounded=rounded,
            **options,
        )
        for name, options in variants(part, blueprint, recipe).items()
    ]
    for graph in graphs:
        part.build(graph)
        assert [each.places for each in graph.pending] == [each.places for each in graphs[0].pending]
    return graphs
