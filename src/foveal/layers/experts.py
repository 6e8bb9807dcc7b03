"""A mixture of experts. Each token runs only the experts that its router picks."""

import math

import numpy as np

from foveal.architecture import Experts
from foveal.checkpoint.weight import Weight
from foveal.errors import ModelError
from foveal.graph.builder import FUSED, Graph, Value
from foveal.layers.linear import BLOCK, ROTATION, Role, linear, store_blocks, store_floats, turn

_SIZE_STEPS = {"cpu": 16, "cuda": 64}  # the quantised kernels take only multiples of these


def experts(g: Graph, x: Value, name: str, width: int, config: Experts) -> Value:
    """SiLU-gated MLPs, mixed by the softmax of the chosen experts' scores."""
    scores = linear(g, x, f"{name}.gate", width, config.count, bias=False, role=Role.EXACT)
    scores = g.reshape(scores, -1, config.count)
    gate_up, down = _weights(g, f"{name}.experts", width, config)
    # The CPU kernel wants each gate row followed by its up row.
    order = np.arange(2 * config.width).reshape(2, -1).T.ravel()
    gate_up = gate_up.map(lambda some: some[:, order])
    form = {
        "k": config.chosen,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
        "swiglu_fusion": 1,
    }
    if not g.quantised:
        first, second = store_floats(g, gate_up), store_floats(g, down)
        return g.op("MoE", x, scores, first, None, second, domain=FUSED, **form)

    bits = 4 if g.precision == "int4" else 8
    block = math.gcd(BLOCK[bits], width, config.width)
    if math.gcd(width, config.width) % _SIZE_STEPS[g.device]:
        raise ModelError(
            f"Experts of {width} by {config.width} cannot be quantised for {g.device}: both sizes must be "
            f"multiples of {_SIZE_STEPS[g.device]}. Use f16."
        )
    x, gate_up = turn(g, x, gate_up, ROTATION)
    packed = [store_blocks(g, each, bits, block, flat=True) for each in (gate_up, down)]
    form |= {"expert_weight_bits": bits, "block_size": block, "accuracy_level": 4, "weights_prepacked": 0}
    return g.op("QMoE", x, scores, *packed[0], None, *packed[1], domain=FUSED, **form)


def _weights(g: Graph, name: str, width: int, config: Experts) -> list[Weight]:
    """Both as [experts, outputs, inputs]. Published files hold them transposed, and newer saves do not."""
    count, inner = config.count, config.width
    shapes = {f"{name}.gate_up_proj": (count, 2 * inner, width), f"{name}.down_proj": (count, width, inner)}
    # One of the two can be square, and then the other tells.
    if all(g.tensors.shape(tensor) == shape for tensor, shape in shapes.items()):
        return [g.tensors.take(tensor, *shape) for tensor, shape in shapes.items()]
    return [
        g.tensors.take(tensor, count, inputs, outputs).map(np.matrix_transpose, (count, outputs, inputs))
        for tensor, (_, outputs, inputs) in shapes.items()
    ]
