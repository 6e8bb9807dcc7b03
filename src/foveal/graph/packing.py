"""The inputs of a decoder graph for the kernels, which packs the tokens of all its sequences into one row."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from foveal.manifest import state_names

_INDEX_INPUTS = {
    "token_offsets": ["sequences_and_one"],
    "past_lengths": ["sequences"],
    "state_slots": ["sequences"],
    "page_table": ["sequences", "longest_in_pages"],
    "window_page_table": ["sequences", "longest_in_pages"],
    "lookaheads": ["tokens"],
    # The same two as if each sequence's wanted tokens were its only new ones.
    "wanted_token_offsets": ["sequences_and_one"],
    "wanted_past_lengths": ["sequences"],
}
_OF_PADDED_BATCH = ("new_lengths", "*last_indices", "*longest", "*two_way_*", state_names("*", "*")[0])
ONLY_WANTED = "foveal.only_wanted"  # a key in the metadata of the nodes that `layers.wanted` makes


def shared_input(graph: ir.Graph, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
    """An input that every layer reads. It is added on first use."""
    if not (found := [each for each in graph.inputs if each.name == name]):
        found.append(ir.val(name, dtype, ir.Shape(shape)))
        graph.inputs.append(found[0])
    return found[0]


def index_input(graph: ir.Graph, name: str) -> ir.Value:
    """One of the inputs that say where each sequence's tokens and state are."""
    return shared_input(graph, name, ir.DataType.INT32, _INDEX_INPUTS[name])


def is_state_output(value: ir.Value) -> bool:
    return fnmatchcase(value.name or "", state_names("*", "*")[1])


def finish_packing(graph: ir.Graph) -> None:
    """Removes the inputs that only a padded batch needs, once the kernels have taken every layer's state."""
    for value in list(graph.inputs):
        name = value.name or ""
        if not value.uses() and any(fnmatchcase(name, each) for each in _OF_PADDED_BATCH):
            graph.inputs.remove(value)
        elif name == "rope_choices":  # one for each token, as a row now holds several sequences
            value.shape = ir.Shape(["batch", "tokens"])
