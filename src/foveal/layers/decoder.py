"""The decoder that every family shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.checkpoint.weight import Floats, Weight
from foveal.graph.builder import Graph, Value
from foveal.layers.embedding import text_embedding
from foveal.layers.experts import mixture
from foveal.layers.layer_inputs import layer_input_sublayer, layer_inputs
from foveal.layers.linear import Role, linear, product
from foveal.layers.mixers.attention import Attention
from foveal.layers.mixers.gated_delta_net import gated_delta_net
from foveal.layers.mlp import gated_mlp
from foveal.layers.residual import Residual, rms_norm
from foveal.layers.wanted import only_wanted
from foveal.progress import log

Head = Callable[[Graph, Residual, DecoderConfig, DecoderNames], Value | None]  # may give the normed stream


def decoder(
    g: Graph,
    config: DecoderConfig,
    names: DecoderNames,
    head: Head,
    *,
    layers: range | None = None,
    from_ids: bool = False,
    with_states: bool = False,
) -> None:
    """Some or all of the layers, then `head`.

    The first `config.additions` layers each take an input that is added to their output (DeepStack).
    """
    shape: list[int | str] = ["batch", "tokens", config.width]
    ids = g.input("input_ids", np.int64, shape[:2]) if from_ids else None
    x = g.input("inputs_embeds", g.dtype, shape) if ids is None else text_embedding(g, config, names, ids)
    layers = range(config.layers) if layers is None else layers
    by_layer = layer_inputs(g, x, ids, config, names) if config.layer_inputs else ()
    size = config.multipliers.stream
    x = g.times(x, size if layers.start == 0 else 1)
    stream = Residual(g, x, config.width, config.norm_eps * size**2, config.gain_offset)
    # From the first layer that shares a KV cache on, a token matters only for its own logits.
    first_shared = min(config.shared_kv.sources) if config.shared_kv else config.layers
    # A graph with only recurrent layers takes no positions and no lengths.
    attention = cache(lambda: Attention(g, config, names, layers))
    states = []
    for index in layers:
        name = names.layer(index)
        if index == first_shared:
            stream.change(partial(only_wanted, g))
        if config.delta_net and index in config.delta_net.layers:
            mixed = gated_delta_net(g, stream, index, config, names, config.delta_net)
        else:
            mixed = attention()(stream, index)
        states.append(stream.total())  # the layer's input, which its norm has just added up
        stream.add(_sublayer_output(g, mixed, f"{name}.{names.post_norms[0]}", config))
        if config.experts and index in config.experts.layers:
            x = mixture(g, stream, index, config, names, config.experts)
        else:
            x = gated_mlp(g, stream, index, config, names)
        stream.add(_sublayer_output(g, x, f"{name}.{names.post_norms[1]}", config))
        if by_layer:
            own = only_wanted(g, by_layer[index]) if index >= first_shared else by_layer[index]
            stream.add(layer_input_sublayer(g, stream.total(), own, name, config))
        if config.layer_scalars:
            stream.change(partial(g.op, "Mul", g.parameter(f"{name}.layer_scalar", 1)))
        if index < config.additions:
            stream.add(g.input(f"addition.{index}", g.dtype, shape))
    ending = head(g, stream, config, names)
    if with_states:
        _output_states(g, states if ending is None else [*states, ending], config.width)


def logits_head(g: Graph, stream: Residual, config: DecoderConfig, names: DecoderNames) -> None:
    """Logits for the tokens that `wanted` picks out of [batch * tokens], and for no others."""
    x = g.reshape(stream.rms_norm(f"{names.body}.{names.norm}"), 1, -1, config.width)
    x = g.op("Gather", x, g.input("wanted", np.int64, ["wanted"]), axis=1)
    logits = product(g, x, _head_weight(g, config, names), None, Role.SENSITIVE)
    logits = g.cast(g.times(logits, config.multipliers.logits), np.float32)
    if config.logit_cap:
        cap = g.constant(config.logit_cap, np.float32)
        logits = g.op("Mul", g.op("Tanh", g.op("Div", logits, cap)), cap)
    g.output("logits", logits, np.float32, [1, "wanted", config.vocabulary])


def vectors_head(g: Graph, stream: Residual, config: DecoderConfig, names: DecoderNames, width: int) -> Value:
    """A retriever's vector for every token. The host normalises them, in f32 on any device."""
    normed = stream.rms_norm(f"{names.body}.{names.norm}")
    projected = normed
    if names.head:
        projected = linear(g, normed, names.head, config.width, width, bias=True, role=Role.EXACT)
    g.output("vectors", projected, g.dtype, ["batch", "tokens", width])
    return normed


def no_head(g: Graph, stream: Residual, config: DecoderConfig, names: DecoderNames) -> None:
    """Output the residual stream, which the next stage takes as its input."""
    g.output("hidden_states", stream.total(), g.dtype, ["batch", "tokens", config.width])


def _output_states(g: Graph, states: Sequence[Value], width: int) -> None:
    """The layers' hidden states side by side, for the tokens in `state_rows`. A static graph gives all."""
    if not g.static:
        rows = g.input("state_rows", np.int64, ["state_rows"])
        states = [g.op("Gather", each, rows, axis=1) for each in states]
    shape: list[int | str] = ["batch", "tokens" if g.static else "state_rows", len(states) * width]
    g.output("states", g.cast(g.op("Concat", *states, axis=2), np.float32), np.float32, shape)


def _sublayer_output(g: Graph, x: Value, post_norm: str, config: DecoderConfig) -> Value:
    """A sublayer's output, as it is added to the stream."""
    if config.post_norms or (config.post_norms is None and f"{post_norm}.weight" in g.tensors):
        x = rms_norm(
            g, x, post_norm, config.width, config.norm_eps, config.gain_offset, config.multipliers.stream
        )
    return g.times(x, config.multipliers.residual)


def _head_weight(g: Graph, config: DecoderConfig, names: DecoderNames) -> Weight:
    name, shape = f"{names.head}.weight", (config.vocabulary, config.width)
    if config.tied_head is not False and name not in g.tensors:
        tied = g.tensors.take(name, *shape, tied_to=names.table)
        return replace(tied, name=f"{tied.name} as the head")  # one graph can hold both
    stored = g.tensors.take(name, *shape)
    if stored.sources:  # a quantised head keeps its codes, and cannot equal the embeddings
        return stored

    def chunks() -> Iterator[Floats]:
        if config.tied_head and not stored.equals(g.tensors.take(names.table, *shape)):
            log.warning(
                "config.json says tie_word_embeddings, but %s differs from the embeddings. "
                "The stored LM head is used, as in transformers.",
                stored.name,
            )
        return stored.chunks()

    return Weight(stored.name, shape, chunks)
