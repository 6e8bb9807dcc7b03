"""How much a prompt's last token attends to each token, in a layer that has yet to run."""

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.graph.builder import Graph, Value
from foveal.layers.linear import Role, linear
from foveal.layers.residual import rms_norm
from foveal.layers.rotary import Angles, angles, rotate


def ranking(g: Graph, config: DecoderConfig, names: DecoderNames, layer: int) -> None:
    """The stream before `layer` to `attention` [tokens], the mean over its heads."""
    name, width, size = names.layer(layer), config.width, config.head_size
    x = g.input("hidden_states", g.dtype, [1, "tokens", width])
    x = rms_norm(g, x, f"{name}.{names.attention_norm}", width, config.norm_eps)
    last = g.constant([-1], np.int64)

    def project(rows: Value, part: str, heads: int) -> Value:
        stored = f"{name}.{names.attention}.{part}"
        return linear(g, rows, stored, width, heads * size, bias=config.qkv_bias, role=Role.SENSITIVE)

    query = project(g.op("Gather", x, last, axis=1), "q_proj", config.heads)
    key = project(x, "k_proj", config.kv_heads)
    rotary = angles(g, "position_ids", [1, "tokens"], config.rope)
    rotary = Angles(tuple(g.op("Gather", each, last, axis=1) for each in rotary.queries), rotary.keys)
    query, key = (
        g.cast(each, np.float32) for each in rotate(g, query, key, rotary, config.heads, config.kv_heads)
    )

    query = g.reshape(query, config.kv_heads, -1, size)  # [key heads, heads that share one, size]
    key = g.op("Transpose", g.reshape(key, -1, config.kv_heads, size), perm=[1, 2, 0])
    scores = g.op("Mul", g.op("MatMul", query, key), g.constant(config.attention_scale, np.float32))
    mean = g.op("ReduceMean", g.op("Softmax", scores), g.constant([0, 1], np.int64), keepdims=0)
    g.output("attention", mean, np.float32, ["tokens"])
