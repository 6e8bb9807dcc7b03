"""Guesses from a decoder's weights alone which channels of its residual stream carry large values."""

from collections.abc import Callable

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats
from foveal.graph.builder import Graph
from foveal.layers.residual import Residual

_TINY = 1e-6  # keeps the quotient of unused channels finite


def mixer_input_sizes(
    g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames
) -> Callable[[], Floats] | None:
    """The relative size of each channel after the norm in front of a layer's attention.

    A few channels are tens of times larger than the rest. Attention reads them at full strength, while
    the same layer's MLP learns to turn them down, by its norm's gain and by its weights. So the inverse of
    the MLP's strength estimates their size. None for a mixture of experts, which has no single MLP.
    """
    if not g.quantised or (config.experts and index in config.experts.layers):
        return None
    layer = names.layer(index)
    own_gain, mlp_gain = (stream.gain(f"{layer}.{each}") for each in (names.attention_norm, names.mlp_norm))
    inner = config.mlp_width_of(index)
    rows = 2 * inner // (len(names.mlp) - 1)  # the gate's rows come first, if it is in this tensor
    up = g.tensors.take(f"{layer}.mlp.{names.mlp[-2]}.weight", rows, config.width)
    up = up.rows(rows - inner, rows)

    def sizes() -> Floats:
        strength = np.abs(mlp_gain.whole()) * np.linalg.norm(
            next(up.chunks()), axis=0
        )  # a sample of the rows
        return np.asarray((np.abs(own_gain.whole()) + _TINY) / (strength + _TINY), np.float32)

    return sizes
