"""What the attention kernels take over from the nodes before them."""

from typing import Any

import onnx_ir as ir

from foveal.graph.patterns import ZERO, Op, anything, constant_of, made_by

SPLIT = Op("Split", anything, lambda widths: constant_of(widths) is not None, outputs=(0, 1, 2), axis=-1)
_ANGLES = 3  # among an attention's: the query's cosines and sines, then the key's


def head_inputs(
    attention: ir.Node, heads: int, kv_heads: int
) -> tuple[list[ir.Value | None], dict[str, Any]]:
    """The inputs and attributes that both attention kernels have.

    They apply the rotary angles, and read the heads from where the product left them.
    """
    inputs: list[ir.Value | None] = [*attention.inputs[:3], None, None, None, None]
    attributes: dict[str, Any] = {"heads": heads, "head_size": 0}
    for index, (name, count) in enumerate([("query", heads), ("key", kv_heads), ("value", kv_heads)]):
        whole_heads = Op(
            "RotaryEmbedding",
            anything,
            anything,
            anything,
            num_heads=count,
            interleaved=ZERO,
            rotary_embedding_dim=ZERO,
        )
        if name != "value" and (rotary := made_by(inputs[index], whole_heads)):
            inputs[index], inputs[_ANGLES + 2 * index], inputs[_ANGLES + 2 * index + 1] = rotary.inputs[:3]
        attributes[f"{name}_start"] = 0
        if split := made_by(inputs[index], SPLIT):
            widths, part = constant_of(split.inputs[1]).tolist(), [*split.outputs, None].index(inputs[index])
            inputs[index], attributes[f"{name}_start"] = split.inputs[0], sum(widths[:part])
            attributes["head_size"] = widths[part] // count
    return inputs, attributes
