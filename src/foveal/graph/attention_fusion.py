"""Replaces a decoder's attention by the kernel that keeps every sequence's KV cache in shared pages."""

from typing import Any

import numpy as np
import onnx_ir as ir

from foveal.graph.head_fusion import head_inputs
from foveal.graph.packing import ONLY_WANTED, index_input, is_state_output, shared_input
from foveal.graph.patterns import CONTRIB, ZERO, Op, anything, attributes_of, constant_of, made_by
from foveal.graph.rewriting import replace, swap
from foveal.manifest import TUNED_HEAD_STEP, cache_input

_KIND = "GroupQueryAttention"
_KEY, _PAST_KEY = 1, 3  # among its inputs


def can_page(graph: ir.Graph, other_states: set[ir.Value]) -> bool:
    """The runtime gives every layer of a fused graph the kernels' KV cache, which no stock operator can read.

    So if one layer's attention must stay stock, the whole graph does.
    """
    written = [
        each.producer() for each in graph.outputs if is_state_output(each) and each not in other_states
    ]
    nodes = [node for node in graph if node.op_type == _KIND]
    sources = _sources(nodes)
    return set(written) <= set(nodes) and all(_is_understood(node, sources[node]) for node in nodes)


def page_attention(graph: ir.Graph) -> None:
    """The layers with a window share one pool of pages, and the other layers share another."""
    nodes = [node for node in graph if node.op_type == _KIND]
    sources, places = _sources(nodes), dict[ir.Node, int]()
    only_wanted = _keep_only_wanted(graph)
    for node in nodes:
        stock, windowed, source = attributes_of(node), _has_window(node), sources[node]
        inputs, attributes = head_inputs(node, stock["num_heads"], stock["kv_num_heads"])
        if source is node:
            places[node] = sum(_has_window(each) == windowed for each in places)
        else:
            inputs[1] = inputs[2] = inputs[5] = inputs[6] = None  # the keys, the values and the keys' angles
        attributes |= {"kv_heads": stock["kv_num_heads"], "scale": stock["scale"], "layer": places[source]}
        attributes |= {"window": stock["local_window_size"]} if windowed else {}
        pool = cache_input("kv_pages", windowed=windowed)
        axes = [cache_input(each, windowed=windowed) for each in ("pages", "layers", "heads", "page")]
        inputs.append(shared_input(graph, pool, ir.DataType.FLOAT16, axes))
        tokens = "wanted_" if only_wanted and source is not node else ""
        indices = [
            cache_input("page_table", windowed=windowed),
            f"{tokens}token_offsets",
            f"{tokens}past_lengths",
        ]
        # A wanted token never lies inside a picture.
        if (last := _two_way_end(node)) and not tokens:
            indices.append("lookaheads")
        for present in filter(ir.Value.is_graph_output, node.outputs[1:]):
            graph.outputs.remove(present)
        replace(
            last or node,
            "PagedAttention",
            [*inputs, *(index_input(graph, each) for each in indices)],
            attributes,
        )


def _keep_only_wanted(graph: ir.Graph) -> bool:
    """Moves the choice of the wanted tokens from the head back to the marked values, if there are any."""
    marks = [node for node in graph if ONLY_WANTED in node.metadata_props]
    if not marks:
        return False
    (wanted,) = (each for each in graph.inputs if each.name == "wanted")
    (choice,) = wanted.consumers()
    assert choice.inputs[0] is not None
    ir.convenience.replace_all_uses_with(choice.outputs[0], choice.inputs[0])
    for mark in marks:
        chosen = ir.node("Gather", [mark.inputs[0], wanted], {"axis": 1})
        swap(mark, [chosen], mark.outputs, chosen.outputs)
    return True


def _sources(nodes: list[ir.Node]) -> dict[ir.Node, ir.Node]:
    """For each node, the first one that uses its cache."""
    first: dict[ir.Value | None, ir.Node] = {}
    return {node: first.setdefault(node.inputs[_PAST_KEY], node) for node in nodes}


def _has_window(node: ir.Node) -> bool:
    return bool(attributes_of(node).get("local_window_size", -1) > 0)


def _is_understood(node: ir.Node, source: ir.Node) -> bool:
    """A node that shares a cache must write the same into it as its source does."""
    windowed = _has_window(node)
    whole = Op(
        _KIND,
        *(anything, anything, anything, _is_cache, _is_cache),
        _named(cache_input("last_indices", windowed=windowed)),
        *(anything, *[None] * 9, anything),
        domain=CONTRIB,
        outputs=(0, 1, 2),
        num_heads=anything,
        kv_num_heads=anything,
        scale=lambda scale: scale != 0,  # the stock operator reads 0 as its default scale
        local_window_size=anything if windowed else (None, -1),
        softcap=ZERO,
        do_rotary=ZERO,
    )
    if not whole.matches(node) or len(node.outputs) != 3 or node.inputs[_KEY:] != source.inputs[_KEY:]:
        return False
    readers = 1 if _two_way_end(node) else 0
    return all(len(cache.uses()) == readers for cache in node.outputs[1:])


def _is_cache(value: ir.Value) -> bool:
    """Whether it is a part of the KV cache that the kernel can lay out in its own way."""
    size = value.shape[-1] if value.shape else None
    alone = value.is_graph_input() and all(each.op_type == _KIND for each in value.consumers())
    return alone and isinstance(size, int) and size % TUNED_HEAD_STEP == 0


def _two_way_end(node: ir.Node) -> ir.Node | None:
    """The last of the nodes that let visual tokens see their whole picture, if `node` is followed by them."""
    stock, (attended, keys, values) = attributes_of(node), node.outputs
    assert keys.shape is not None
    heads, kv_heads, size = stock["num_heads"], stock["kv_num_heads"], keys.shape[-1]

    def own_input(name: str) -> Any:
        return _named(cache_input(name, windowed=_has_window(node)))

    def is_scale(value: ir.Value) -> bool:
        return bool(constant_of(value) == np.float32(stock["scale"]))

    query = Op("Mul", Op("Gather", node.inputs[0], _named("two_way_rows"), axis=1), is_scale)
    query = Op("Reshape", query, np.array([0, 0, kv_heads, heads // kv_heads, size]))
    seen_keys, seen_values = (
        Op("Gather", each, own_input("two_way_keys"), axis=2) for each in (keys, values)
    )
    scores = Op(
        "MatMul",
        Op("Transpose", query, perm=[0, 2, 3, 1, 4]),
        Op("Transpose", seen_keys, perm=[0, 1, 2, 4, 3]),
    )
    x = Op("MatMul", Op("Softmax", Op("Add", scores, own_input("two_way_mask"))), seen_values)
    x = Op("Reshape", Op("Transpose", x, perm=[0, 3, 1, 2, 4]), np.array([0, 0, heads * size]))
    last = Op("Gather", Op("Concat", attended, x, axis=1), _named("two_way_order"), axis=1)
    later = [each.outputs[0] for joined in attended.consumers() for each in joined.outputs[0].consumers()]
    return made_by(later[0], last) if len(later) == 1 else None


def _named(name: str) -> Any:
    return lambda value: value.is_graph_input() and value.name == name
