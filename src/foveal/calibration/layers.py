"""Runs the samples through a decoder in f32, one layer at a time, and rounds each layer's weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.architecture import DecoderConfig
from foveal.calibration.compensation import Moments, Rounder
from foveal.calibration.samples import Sample
from foveal.checkpoint.tensors import Tensors
from foveal.checkpoint.weight import Floats
from foveal.engine.two_way import unbroken_runs
from foveal.errors import ModelError
from foveal.families.family import Blueprint
from foveal.graph.builder import Graph, data_file
from foveal.graph.data import Pending, Place, writing_all
from foveal.graph.rounded import Probe, Rounded
from foveal.layers.decoder import decoder, no_head
from foveal.layers.linear import BLOCK
from foveal.manifest import cache_input
from foveal.options import Precision
from foveal.progress import bar
from foveal.runtime.devices.sessions import open_on_host
from foveal.runtime.runners import two_way
from foveal.runtime.runners.runner import Segment

# Errors at visual tokens cause a few percent of the change in an answer, so only some of those are counted.
_VISUAL_STRIDE = 7
_TOKENS_AT_ONCE = 1024  # that are added to the moments


def round_layers(
    blueprint: Blueprint,
    tensors: Tensors,
    precision: Precision,
    samples: Sequence[Sample],
    scratch: Path,
    threads: int,
) -> dict[str, Rounded]:
    """The layers' quantised weights by their names, in files under `scratch`. The samples are used up."""
    rounded: dict[str, Rounded] = {}
    with bar("Calibrating", blueprint.decoder.layers) as progress:
        for layer in range(blueprint.decoder.layers):
            g = Graph(scratch / "layer.onnx", tensors, precision, "cpu", probing=True)
            decoder(g, blueprint.decoder, blueprint.names, no_head, layers=range(layer, layer + 1))
            for probe in g.probes:
                g.output(_output_name(probe), probe.input, np.float32, [1, "tokens", probe.weight.shape[1]])
            with writing_all(g.pending, int):
                g.save()
            moments = _measure(open_on_host(g.path, threads), g.probes, samples, layer, blueprint)
            data_file(g.path).unlink()
            pending = [
                _pending(probe, moments.pop(0), scratch / f"{layer}.{index}.data")
                for index, probe in enumerate(g.probes)
            ]
            with writing_all(pending, int):
                rounded |= {each.places[0].name: Rounded(each.file, *each.places) for each in pending}
            del pending  # it holds the factors, which are as large as the moments
            progress.update()
    return rounded


def _output_name(probe: Probe) -> str:
    return f"input of {probe.weight.name}"


def _measure(
    session: Any, probes: Sequence[Probe], samples: Sequence[Sample], layer: int, blueprint: Blueprint
) -> list[Moments]:
    """The moments of each product's inputs. Each sample's embeddings become the layer's output."""
    width, outputs = blueprint.decoder.width, ["hidden_states", *map(_output_name, probes)]
    moments = [Moments(probe.weight.shape[1], BLOCK[probe.bits]) for probe in probes]
    waiting: list[list[Floats]] = []
    for sample in samples:
        hidden, *inputs = session.run(outputs, _feed(session, sample, layer, blueprint.decoder))
        if not np.isfinite(hidden).all():
            raise ModelError(
                f"Layer {layer} gives values that are not finite, even in f32. Check the weights."
            )
        sample.embeddings[:, :width] = hidden[0]
        waiting.append([_counted(each[0], sample.is_visual) for each in inputs])
        if sample is samples[-1] or sum(len(each[0]) for each in waiting) >= _TOKENS_AT_ONCE:
            for total, rows in zip(moments, zip(*waiting, strict=True), strict=True):
                total.add(np.concatenate(rows))
            waiting.clear()
    return moments


def _counted(inputs: Floats, is_visual: NDArray[np.bool_]) -> Floats:
    """The inputs of the text's tokens and of some visual ones, which count no more than a usual token.

    At the first token a few layers have inputs a hundred times the usual. Such a row is shortened, because
    it would set the damping for all the others, but it stays long enough to be fitted almost exactly.
    """
    text, visual = inputs[~is_visual], inputs[is_visual][::_VISUAL_STRIDE]
    rows = np.concatenate([text, visual])
    lengths = np.linalg.norm(rows, axis=1)
    limits = np.median(lengths[: len(text)]) * np.where(np.arange(len(rows)) < len(text), 10, 1)
    return np.asarray(rows * np.minimum(1, limits / np.maximum(lengths, 1e-30)).astype(np.float32)[:, None])


def _feed(session: Any, sample: Sample, layer: int, config: DecoderConfig) -> dict[str, NDArray[Any]]:
    """The inputs that run a whole sample as one prompt. All others are a state, which starts as zeros."""
    tokens, width = len(sample.embeddings), config.width
    known: dict[str, NDArray[Any]] = {
        "inputs_embeds": sample.embeddings[None, :, :width],
        f"addition.{layer}": sample.embeddings[None, :, (layer + 1) * width : (layer + 2) * width],
        "position_ids": sample.positions[:, None],
        "rope_choices": np.zeros((1, 1), np.int64),
        "new_lengths": np.array([tokens], np.int32),
    }
    segment = Segment(0, tokens, two_way=unbroken_runs(np.flatnonzero(sample.is_visual)))
    own = {"last_indices": np.array([tokens - 1], np.int32), "longest": np.array(tokens, np.int32)}
    window, rows = config.attention_form(layer).window, two_way.rows(segment, tokens)
    own |= (
        two_way.masked_keys(segment, 0, window, np.dtype(np.float32))
        if layer in config.two_way_layers
        else {}
    )
    known |= rows | {cache_input(name, windowed=bool(window)): values for name, values in own.items()}
    sizes = {"batch": 1, cache_input("capacity", windowed=bool(window)): tokens}
    return {
        each.name: known[each.name].copy()
        if each.name in known
        else np.zeros([sizes.get(axis, axis) for axis in each.shape], np.float32)
        for each in session.get_inputs()
    }


def _pending(probe: Probe, moments: Moments, file: Path) -> Pending:
    weight, rounder = probe.weight, Rounder(moments, probe.bits)
    shape = (weight.shape[0], -(-weight.shape[1] // moments.block))
    codes = Place(weight.name, (*shape, moments.block * probe.bits // 8), np.dtype(np.uint8), 0)
    scales = Place(f"{weight.name}.scales", shape, np.dtype(np.float32), codes.length)
    return Pending(file, [codes, scales], map(rounder, weight.chunks()))
