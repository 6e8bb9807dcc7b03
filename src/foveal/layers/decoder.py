"""The decoder that every family shares."""

from collections.abc import Callable
from functools import partial

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.tensors import Weight
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate
from foveal.layers.attention import CachedAttention
from foveal.layers.embedding import token_table
from foveal.layers.linear import Role, linear, normed_linear, product
from foveal.layers.residual import Residual
from foveal.layers.rotary import Angles, angles, rotate
from foveal.progress import log

Head = Callable[[Graph, Residual, DecoderConfig, DecoderNames], None]


def decoder(
    g: Graph,
    config: DecoderConfig,
    names: DecoderNames,
    head: Head,
    *,
    layers: range | None = None,
    additions: int = 0,
) -> None:
    """Some or all of the layers, then `head`.

    The first `additions` layers each take an input that is added to their output (DeepStack).
    """
    shape: list[int | str] = ["batch", "tokens", config.width]
    stream = Residual(g, g.input("inputs_embeds", g.dtype, shape), config.width, config.norm_eps)
    positions = g.input("position_ids", np.int64, [config.rope.axis_count, "batch", "tokens"])
    turns = angles(g, positions, config.rope)
    attend = CachedAttention(g, config)
    for index in range(config.layers) if layers is None else layers:
        name = f"{names.body}.layers.{index}"
        stream.add(_attention(g, stream, name, config, turns, partial(attend, index)))
        stream.add(_gated_mlp(g, stream, name, config))
        if index < additions:
            stream.add(g.input(f"addition.{index}", g.dtype, shape))
    head(g, stream, config, names)


def logits_head(g: Graph, stream: Residual, config: DecoderConfig, names: DecoderNames) -> None:
    """Logits for the tokens that `wanted` picks out of [batch * tokens], and for no others."""
    x = g.reshape(stream.rms_norm(f"{names.body}.norm"), 1, -1, config.width)
    x = g.op("Gather", x, g.input("wanted", np.int64, ["wanted"]), axis=1)
    logits = product(g, x, _head_weight(g, config, names), None, Role.SENSITIVE)
    g.output("logits", g.cast(logits, np.float32), np.float32, [1, "wanted", config.vocabulary])


def no_head(g: Graph, stream: Residual, config: DecoderConfig, names: DecoderNames) -> None:
    """The stream as it is, for a graph of later layers to take."""
    g.output("hidden_states", stream.total(), g.dtype, ["batch", "tokens", config.width])


def _attention(
    g: Graph, stream: Residual, layer: str, config: DecoderConfig, turns: Angles, attend: Callable[..., Value]
) -> Value:
    name = f"{layer}.self_attn"
    g.tensors.skip(f"{name}.rotary_emb.inv_freq")  # early Llama checkpoints saved this derived buffer
    wide, narrow = config.heads * config.head_size, config.kv_heads * config.head_size
    outputs = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
    qkv = normed_linear(g, stream, f"{layer}.input_layernorm", outputs, bias=config.qkv_bias)
    query, key, value = g.split(qkv, wide, narrow, narrow)
    x = attend(rotate(g, query, turns, config.heads), rotate(g, key, turns, config.kv_heads), value)
    return linear(g, x, f"{name}.o_proj", wide, config.width, bias=config.output_bias, role=Role.DECODER)


def _gated_mlp(g: Graph, stream: Residual, layer: str, config: DecoderConfig) -> Value:
    name, inner, bias = f"{layer}.mlp", config.mlp_width, config.mlp_bias
    outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    both = normed_linear(g, stream, f"{layer}.post_attention_layernorm", outputs, bias=bias)
    gate, up = g.split(both, inner, inner)
    x = g.op("Mul", activate(g, gate, config.activation), up)
    return linear(g, x, f"{name}.down_proj", inner, config.width, bias=bias, role=Role.DECODER)


def _head_weight(g: Graph, config: DecoderConfig, names: DecoderNames) -> Weight:
    name = f"{names.head}.weight"
    if config.tied_head and name not in g.tensors:
        return token_table(g, config, names)
    stored = g.tensors.take(name, config.vocabulary, config.width)
    if config.tied_head and not stored.equals(token_table(g, config, names)):
        log.warning(
            "config.json says tie_word_embeddings, but %s differs from the embeddings. "
            "The stored head is used, as in transformers.",
            name,
        )
    return stored
