"""The kernel takes a recurrent layer only if it computes exactly what the stock nodes do."""

import onnx_ir as ir
import pytest

import foveal
from foveal.graph.fusion import fuse
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    checkpoint = qwen3_5_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    return foveal.export(checkpoint, tmp_path_factory.mktemp("folder"), precision="int8") / "decoder.onnx"


def last(graph, kind):
    return [node for node in graph if node.op_type == kind][-1]


def with_attribute(kind, name, value):
    def change(graph):
        (last(graph, kind).attributes[name],) = ir.convenience.convert_attributes({name: value})

    return change


def swap_query_and_key(graph):
    rule = last(graph, "LinearAttention")
    query, key = rule.inputs[:2]
    rule.replace_input_with(0, key)
    rule.replace_input_with(1, query)


def bias_the_convolution(graph):
    convolution = last(graph, "CausalConvWithState")
    convolution.replace_input_with(2, convolution.inputs[1])


CHANGES = {
    "a scale": with_attribute("LinearAttention", "scale", 0.5),
    "another rule": with_attribute("LinearAttention", "update_rule", "delta"),
    "a dilation": with_attribute("CausalConvWithState", "dilation", 2),
    "no activation": with_attribute("CausalConvWithState", "activation", "none"),
    "a sigmoid gate": with_attribute("GatedRMSNorm", "activation", "sigmoid"),
    "swapped inputs": swap_query_and_key,
    "a bias": bias_the_convolution,
    "an inner value as an output": lambda graph: graph.outputs.append(
        last(graph, "LinearAttention").outputs[0]
    ),
}


def test_every_layer_becomes_the_kernel_with_its_own_part_of_the_state(portable):
    model = ir.load(portable)
    assert fuse(model, [])
    offsets = [
        node.attributes["state_offset"].value for node in model.graph if node.op_type == "GatedDeltaNet"
    ]
    values = 4 * 16 * 48 + 3 * (2 * 2 * 16 + 4 * 48)
    assert offsets == [0, values, 2 * values]
    assert [each.name for each in model.graph.outputs] == ["logits"]
    assert not [each.name for each in model.graph.inputs if each.name.startswith("past_key_values")]


@pytest.mark.parametrize("name", CHANGES)
def test_one_layer_that_differs_leaves_the_whole_graph_stock(name, portable):
    model = ir.load(portable)
    CHANGES[name](model.graph)
    before = str(model.graph)
    assert not fuse(model, [])
    assert str(model.graph) == before
