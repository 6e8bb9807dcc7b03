"""Embeds a saved graph in another. Both read the same file of weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from foveal.graph.builder import Graph, Value


def inline(g: Graph, saved: Path, feeds: Mapping[str, Value]) -> dict[str, Value]:
    """Copy the saved graph into `g`, and return its outputs by name. Unused `feeds` are ignored."""
    inner = _opened(saved, feeds)
    outputs = dict(zip(_names(inner.outputs), inner.outputs, strict=True))
    nodes, weights = list(inner), list(inner.initializers.values())
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    g.adopt(nodes, weights)
    return outputs


def scan(g: Graph, saved: Path, feeds: Mapping[str, Value], over: str) -> Value:
    """Run the saved graph once for each row of `feeds[over]`, and stack its single output."""
    inner = _opened(saved, feeds, kept=over)
    return g.op("Scan", feeds[over], body=inner, num_scan_inputs=1)


def _opened(saved: Path, feeds: Mapping[str, Value], kept: str | None = None) -> ir.Graph:
    inner = ir.load(saved).graph
    results = [value for node in inner for value in node.outputs if value.name]
    for value in (*inner.inputs, *inner.initializers.values(), *results):
        value.name = f"{saved.stem}/{value.name}"
    for node in inner:
        node.name = f"{saved.stem}/{node.name}"
    for name, value in zip(_names(inner.inputs), list(inner.inputs), strict=True):
        if name != kept:
            value.replace_all_uses_with(feeds[name])
            inner.inputs.remove(value)
    return inner


def _names(values: Sequence[Value]) -> list[str]:
    return [str(value.name).partition("/")[2] for value in values]
