"""A mixture of experts. A token runs the experts that its router picks, or with fixed shapes all of them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.architecture import Activation, DecoderConfig, DecoderNames, Experts
from foveal.checkpoint.weight import Floats, Weight, gather, stack
from foveal.errors import ModelError
from foveal.graph.builder import FUSED, Graph, Value
from foveal.layers.activations import gate
from foveal.layers.linear import (
    BLOCK,
    ROTATION,
    Role,
    kept_experts,
    linear,
    product,
    store_blocks,
    store_floats,
)
from foveal.layers.mlp import gated_mlp, shared_expert
from foveal.layers.residual import Residual, rms_norm
from foveal.layers.rotation import hadamard_rotate
from foveal.layers.sorted_experts import sorted_experts

_SIZE_STEPS = {"cpu": 16, "cuda": 64}  # the quantised kernels take only multiples of these
_ROWS_AT_ONCE = 64
_GATES = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}  # as the fused operators name them


def mixture(
    g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames, sizes: Experts
) -> Value:
    if sizes.beside_mlp:
        return _beside_mlp(g, stream, index, config, names, sizes)
    layer = names.layer(index)
    x = stream.rms_norm(f"{layer}.{names.mlp_norm}")
    scores = linear(g, x, f"{layer}.mlp.gate", config.width, sizes.count, bias=False, role=Role.EXACT)
    routed = _routed(g, x, scores, f"{layer}.mlp.experts", config, sizes)
    if not sizes.shared_width:
        return routed
    shared = shared_expert(g, x, f"{layer}.mlp.shared_expert", sizes.shared_width, config, names)
    return g.op("Add", routed, shared)


def _beside_mlp(
    g: Graph, stream: Residual, index: int, config: DecoderConfig, names: DecoderNames, sizes: Experts
) -> Value:
    """The plain MLP plus the experts. Each has a norm before and after it, and the router has one too."""
    layer, width, eps = names.layer(index), config.width, config.norm_eps
    plain = gated_mlp(g, stream, index, config, names)
    gain = g.tensors.take(f"{layer}.router.scale", width).map(lambda gain: gain * np.float32(width**-0.5))
    x = g.op("RMSNormalization", stream.total(), g.floats(gain), epsilon=eps)
    scores = linear(g, x, f"{layer}.router.proj", width, sizes.count, bias=False, role=Role.EXACT)
    factors = g.tensors.take(f"{layer}.router.per_expert_scale", sizes.count)
    x = stream.rms_norm(f"{layer}.{names.mlp_norm}_2")
    routed = _routed(g, x, scores, f"{layer}.experts", config, sizes, factors)
    after = f"{layer}.{names.post_norms[1]}"
    return g.op(
        "Add", *(rms_norm(g, each, f"{after}_{at}", width, eps) for at, each in [(1, plain), (2, routed)])
    )


def _routed(
    g: Graph,
    x: Value,
    scores: Value,
    name: str,
    decoder: DecoderConfig,
    config: Experts,
    factors: Weight | None = None,
) -> Value:
    """Gated MLPs, mixed by the softmax of the chosen experts' scores, and times any `factors` of theirs."""
    width, activation = decoder.width, decoder.activation
    scores = g.reshape(scores, -1, config.count)
    gate_up, down = _weights(g, name, width, config)
    if activation != "silu" and g.form == "cpu":  # ONNX Runtime has the other gates only on CUDA
        return sorted_experts(g, x, scores, gate_up, down, config.chosen, activation, factors)
    if activation not in _GATES:
        raise ModelError(
            f"Experts with the activation {activation} run only on the CPU, with dynamic shapes."
        )
    if factors:
        down = down.map_rows(lambda some, where: some * factors.whole()[where, None, None])
    if g.static:
        return _masked(g, x, scores, gate_up, down, config, activation)
    # The CPU kernel wants each gate row followed by its up row.
    order = np.arange(2 * config.width).reshape(2, -1).T.ravel()
    gate_up = gate_up.reorder_rows(order)
    form = {
        "k": config.chosen,
        "normalize_routing_weights": 1,
        "activation_type": _GATES[activation],
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
        "swiglu_fusion": 1,
    }
    if not g.quantised:
        first, second = store_floats(g, gate_up), store_floats(g, down)
        return g.op("MoE", x, scores, first, None, second, domain=FUSED, **form)

    bits = 4 if g.precision == "int4" else 8
    block = math.gcd(BLOCK[bits], width, config.width)
    if math.gcd(width, config.width) % _SIZE_STEPS[g.form]:
        raise ModelError(
            f"Experts of {width} by {config.width} cannot be quantised for {g.form}: both sizes must be "
            f"multiples of {_SIZE_STEPS[g.form]}. Use f16."
        )
    form |= {"accuracy_level": 4, "weights_prepacked": 0}
    if kept := kept_experts(g, gate_up, down):
        return g.op("QMoE", x, scores, *kept, domain=FUSED, expert_weight_bits=4, block_size=BLOCK[4], **form)
    x, gate_up = hadamard_rotate(g, x, gate_up, ROTATION)
    packed = [store_blocks(g, each, bits, block, flat=True) for each in (gate_up, down)]
    form |= {"expert_weight_bits": bits, "block_size": block}
    return g.op("QMoE", x, scores, *packed[0], None, *packed[1], domain=FUSED, **form)


def _masked(
    g: Graph, x: Value, scores: Value, gate_up: Weight, down: Weight, config: Experts, activation: Activation
) -> Value:
    """All the experts as one wide MLP, in which those that are not chosen are multiplied by zero."""
    count, width, inner = down.shape
    best, chosen = g.ops("TopK", scores, g.constant([config.chosen], np.int64), count=2)
    marks = g.op("Equal", g.reshape(chosen, -1, config.chosen, 1), g.constant(range(count), np.int64))
    shares = g.op("MatMul", g.reshape(g.op("Softmax", best), -1, 1, config.chosen), g.cast(marks, g.dtype))

    rows = gate_up.map(lambda some: some.reshape(-1, width), (count * 2 * inner, width))
    both = g.reshape(product(g, x, rows, None, Role.DECODER), -1, count, 2 * inner)
    x = g.op("Mul", gate(g, both, inner, activation), g.reshape(shares, -1, count, 1))

    def side_by_side() -> Iterator[Floats]:
        whole = down.whole()
        for start in range(0, width, _ROWS_AT_ONCE):
            yield whole[:, start : start + _ROWS_AT_ONCE].swapaxes(0, 1).reshape(-1, count * inner)

    x = g.reshape(x, g.size("batch"), g.size("tokens"), count * inner)
    return product(g, x, Weight(down.name, (width, count * inner), side_by_side), None, Role.DECODER)


def _weights(g: Graph, name: str, width: int, config: Experts) -> list[Weight]:
    """Both as [experts, outputs, inputs].

    A checkpoint holds each expert apart, or all of them stacked, or stacked and transposed.
    """
    count, inner = config.count, config.width
    if f"{name}.0.gate_proj.weight" in g.tensors:
        return [
            _gathered(g, name, ("gate_proj", "up_proj"), count, inner, width),
            _gathered(g, name, ("down_proj",), count, width, inner),
        ]
    shapes = {f"{name}.gate_up_proj": (count, 2 * inner, width), f"{name}.down_proj": (count, width, inner)}
    # One of the two can be square, and then the other tells.
    if all(g.tensors.shape(tensor) == shape for tensor, shape in shapes.items()):
        return [g.tensors.take(tensor, *shape) for tensor, shape in shapes.items()]
    return [
        g.tensors.take(tensor, count, inputs, outputs).map(np.matrix_transpose, (count, outputs, inputs))
        for tensor, (_, outputs, inputs) in shapes.items()
    ]


def _gathered(g: Graph, name: str, parts: Sequence[str], count: int, outputs: int, inputs: int) -> Weight:
    """The experts' separate tensors as one, [experts, parts * outputs, inputs]. A chunk is one expert."""
    experts = [
        stack([g.tensors.take(f"{name}.{index}.{part}.weight", outputs, inputs) for part in parts])
        for index in range(count)
    ]
    return gather(f"{name}.*.{'+'.join(parts)}", experts)
