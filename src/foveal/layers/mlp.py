"""A decoder's gated MLP."""

from functools import cache

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats, Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import gate
from foveal.layers.linear import Role, linear, normed_product, product, stacked
from foveal.layers.residual import Residual

# In a decoder of ten layers or more, the MLPs whose errors cost the most for their size keep 8 bits. They are
# the first, which works on the bare embeddings, and the last ones, after which no layer corrects an error.
_DEEP = 10
_LAST_MLPS = 10  # one layer in this many
_LAST_DOWN_PROJECTIONS = 3  # likewise; one has half the weights of its gate and up, and nearly their effect

_Affine = tuple[Weight, Weight | None]  # a weight and its bias


def gated_mlp(g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames) -> Value:
    layer, (first_role, last_role) = names.layer(index), _roles(index, config.layers)
    first, last = _weights(g, f"{layer}.mlp", config.mlp_width, config, names)
    x = normed_product(g, stream, f"{layer}.{names.mlp_norm}", *first, first_role)
    return product(g, gate(g, x, config.mlp_width, config.activation), *last, last_role)


def shared_expert(
    g: Graph, normed: Value, name: str, inner: int, config: DecoderConfig, names: DecoderNames
) -> Value:
    """The MLP that every token of a mixture runs, scaled by one gate for each token."""
    first, last = _weights(g, name, inner, config, names)
    x = gate(g, product(g, normed, *first, Role.SENSITIVE), inner, config.activation)
    share = linear(g, normed, f"{name}_gate", config.width, 1, bias=False, role=Role.EXACT)
    return g.op("Mul", product(g, x, *last, Role.SENSITIVE), g.op("Sigmoid", share))


def _roles(index: int, layers: int) -> tuple[Role, Role]:
    """Of the gate and up projections, and of the down projection."""

    def role(one_in: int) -> Role:
        is_near_an_end = not 0 < index < layers - layers // one_in
        return Role.SENSITIVE if layers >= _DEEP and is_near_an_end else Role.DECODER

    return role(_LAST_MLPS), role(_LAST_DOWN_PROJECTIONS)


def _weights(
    g: Graph, name: str, inner: int, config: DecoderConfig, names: DecoderNames
) -> tuple[_Affine, _Affine]:
    """The gate and up projections as one, and then the down projection."""
    *first, last = (f"{name}.{each}" for each in names.mlp)
    both, both_bias = stacked(g, dict.fromkeys(first, inner), config.width, bias=config.mlp_bias)
    down, down_bias = stacked(g, {last: config.width}, inner, bias=config.mlp_bias)
    if g.quantised:
        both, both_bias, down = _balanced(both, both_bias, down)
    return (both, both_bias), (down, down_bias)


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
