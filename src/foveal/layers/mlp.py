"""A decoder's gated MLP."""

from functools import cache

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats, Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import gate
from foveal.layers.linear import Role, normed_product, product, stacked
from foveal.layers.residual import Residual

_LAST_LAYERS = 12  # one in this many, at the end, where no later layer mends an error


def gated_mlp(g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames) -> Value:
    layer, inner = names.layer(index), config.mlp_width
    *first, last = (f"{layer}.mlp.{each}" for each in names.mlp)
    both, both_bias = stacked(g, dict.fromkeys(first, inner), config.width, bias=config.mlp_bias)
    down, down_bias = stacked(g, {last: config.width}, inner, bias=config.mlp_bias)
    if g.quantised:
        both, both_bias, down = _balanced(both, both_bias, down)
    role = Role.SENSITIVE if index >= config.layers - config.layers // _LAST_LAYERS else Role.DECODER
    x = normed_product(g, stream, f"{layer}.{names.mlp_norm}", both, both_bias, role)
    return product(g, gate(g, x, inner, config.activation), down, down_bias, role)


def _balanced(both: Weight, bias: Weight | None, down: Weight) -> tuple[Weight, Weight | None, Weight]:
    """The same MLP, in which each up row has taken over part of its down column's size."""
    inner = down.shape[1]

    @cache
    def factors() -> Floats:
        balance = quantize.inner_balance(both.chunks(), down.chunks())
        return np.concatenate([np.ones_like(balance), balance])

    def scaled(rows: Floats, where: slice) -> Floats:
        return np.asarray((rows.T * factors()[where]).T)

    return (
        both.map_rows(scaled),
        bias and bias.map_rows(scaled),
        down.map(lambda rows: rows / factors()[inner:]),
    )
