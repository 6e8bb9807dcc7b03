"""Per-layer embeddings: each layer gets a short vector for every token, and adds it through a gate."""

import math
from collections.abc import Sequence

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate
from foveal.layers.embedding import layer_embeddings
from foveal.layers.linear import Role, linear
from foveal.layers.residual import rms_norm


def layer_inputs(
    g: Graph, x: Value, ids: Value | None, config: DecoderConfig, names: DecoderNames
) -> Sequence[Value]:
    """Each layer's vectors, [batch, tokens, width]: a table's rows mixed with a projection of the input `x`.

    A decoder that has the token `ids` holds the table. Otherwise the embedding graph has looked the rows up.
    """
    assert config.layer_inputs is not None
    width, total = config.layer_inputs.width, config.layer_input_width
    if ids is None:
        stored = g.input("layer_embeds", g.dtype, ["batch", "tokens", total])
    else:
        stored = g.reshape(layer_embeddings(g, config, names, ids), 0, 0, total)
    projection, norm = f"{names.body}.per_layer_model_projection", f"{names.body}.per_layer_projection_norm"
    x = linear(
        g, g.times(x, config.width**-0.5), projection, config.width, total, bias=False, role=Role.SENSITIVE
    )
    x = rms_norm(
        g, g.reshape(x, 0, 0, config.layers, width), norm, width, config.norm_eps, times=math.sqrt(0.5)
    )
    both = g.op("Add", g.reshape(x, 0, 0, total), g.times(stored, math.sqrt(width / 2)))
    return g.split(both, *[width] * config.layers)


def layer_input_sublayer(g: Graph, x: Value, own: Value, layer: str, config: DecoderConfig) -> Value:
    """What a layer adds to the stream `x` after its MLP, given its `own` vectors."""
    assert config.layer_inputs is not None
    width, inner = config.width, config.layer_inputs.width
    x = linear(g, x, f"{layer}.per_layer_input_gate", width, inner, bias=False, role=Role.SENSITIVE)
    x = g.op("Mul", activate(g, x, config.activation), own)
    x = linear(g, x, f"{layer}.per_layer_projection", inner, width, bias=False, role=Role.SENSITIVE)
    return rms_norm(g, x, f"{layer}.post_per_layer_input_norm", width, config.norm_eps)
