"""A decoder's gated MLP."""

from functools import cache

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats, Weight
from foveal.graph import quantize
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import gate
from foveal.layers.linear import Role, linear, may_balance, normed_product, product, stacked
from foveal.layers.residual import Residual

_FEWEST_LAYERS = 10  # for any MLP to keep 8 bits

_Affine = tuple[Weight, Weight | None]  # a weight and its bias


def gated_mlp(g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames) -> Value:
    layer, (first_role, last_role) = names.layer(index), _roles(index, config.layers)
    inner = config.mlp_width_of(index)
    first, last = _weights(g, f"{layer}.mlp", inner, config, names)
    x = normed_product(g, stream, f"{layer}.{names.mlp_norm}", *first, first_role)
    return product(g, gate(g, x, inner, config.activation), *last, last_role)


def shared_expert(
    g: Graph, normed: Value, name: str, inner: int, config: DecoderConfig, names: DecoderNames
) -> Value:
    """The MLP that every token of a mixture runs, scaled by one gate for each token."""
    first, last = _weights(g, name, inner, config, names)
    x = gate(g, product(g, normed, *first, Role.SENSITIVE), inner, config.activation)
    share = linear(g, normed, f"{name}_gate", config.width, 1, bias=False, role=Role.EXACT)
    return g.op("Mul", product(g, x, *last, Role.SENSITIVE), g.op("Sigmoid", share))


def _roles(index: int, layers: int) -> tuple[Role, Role]:
    """The roles of the gate and up projections, and of the down projection.

    Errors cost the most near a decoder's ends. The first MLPs work on single tokens, so calibration can
    predict little of their inputs, and no later layer corrects the last ones. A down projection has half
    the weights of the other two, and nearly their effect.
    """
    if layers < _FEWEST_LAYERS:
        return Role.DECODER, Role.DECODER
    if not 0 < index < layers - layers // 10:
        return Role.SENSITIVE, Role.SENSITIVE
    is_in_middle_third = layers // 3 <= index < layers - layers // 3
    return Role.DECODER, Role.DECODER if is_in_middle_third else Role.SENSITIVE


def _weights(
    g: Graph, name: str, inner: int, config: DecoderConfig, names: DecoderNames
) -> tuple[_Affine, _Affine]:
    """The gate and up projections as one, and then the down projection."""
    *first, last = (f"{name}.{each}" for each in names.mlp)
    both, both_bias = stacked(
        g, dict.fromkeys(first, 2 * inner // len(first)), config.width, bias=config.mlp_bias
    )
    down, down_bias = stacked(g, {last: config.width}, inner, bias=config.mlp_bias)
    if may_balance(g, both, down):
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
