"""Patterns that describe a node in full, so that a node with anything more does not match."""

from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

CONTRIB = "com.microsoft"


class Op:
    """An operator with these inputs and attributes and no others. Only its `outputs` may be in use.

    Each input or attribute is described by one of these:

    - None, if it must be absent;
    - a tuple of alternatives;
    - an `Op`, for the node that makes it;
    - an array, for a constant with those values;
    - a function that accepts or rejects it, and is called only if it is present;
    - or else the exact value that it must have.
    """

    def __init__(
        self,
        kind: str,
        *inputs: object,
        domain: str = "",
        outputs: tuple[int, ...] = (0,),
        **attributes: object,
    ) -> None:
        self._identity = (domain, kind)
        self._inputs, self._outputs, self._attributes = inputs, outputs, attributes

    def matches(self, node: ir.Node) -> bool:
        if (node.domain, node.op_type) != self._identity:
            return False
        given = attributes_of(node)
        return (
            all(index in self._outputs or not is_used(each) for index, each in enumerate(node.outputs))
            and all(_fits(given.get(name), self._attributes.get(name)) for name in given | self._attributes)
            and all(_fits(*pair) for pair in zip_longest(node.inputs, self._inputs))
        )


ZERO = (None, 0)  # matches an attribute that is 0, or absent where that is its default


def anything(value: object) -> bool:
    return True


def made_by(value: ir.Value | None, *patterns: Op) -> ir.Node | None:
    """The node that makes `value`, if it matches one of the patterns."""
    node = value.producer() if value is not None else None
    return node if node is not None and any(each.matches(node) for each in patterns) else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def constant_of(value: ir.Value | None) -> Any:
    """The array of a constant that is kept in the graph itself, or else None. Weights are never read."""
    tensor = value.const_value if value is not None else None
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()


def _fits(given: Any, pattern: object) -> bool:
    if isinstance(pattern, tuple):
        return any(_fits(given, each) for each in pattern)
    if given is None or pattern is None:
        return given is pattern
    if isinstance(pattern, Op):
        return made_by(given, pattern) is not None
    if isinstance(pattern, np.ndarray):
        return np.array_equal(constant_of(given), pattern)
    if callable(pattern):
        return bool(pattern(given))
    return bool((list(given) if isinstance(given, tuple) else given) == pattern)
