"""Puts new nodes in the place of an old one."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

DOMAIN = "foveal"  # of the CPU kernels


def replace(
    old: ir.Node, kind: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> None:
    """A kernel takes over the node's first output."""
    new = ir.node(kind, inputs, attributes, domain=DOMAIN)
    swap(old, [new], old.outputs[:1], new.outputs)


def swap(old: ir.Node, new: Sequence[ir.Node], results: Sequence[ir.Value], by: Sequence[ir.Value]) -> None:
    assert old.graph is not None
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], new, results, by)
