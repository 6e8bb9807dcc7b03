"""Reasoning, content and tool calls are told apart, however the text arrives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.frontend.parsing import AnswerFormat, AnswerParser
from foveal.frontend.tool_calls import Call, read_call

CALL = json.dumps({"name": "weather", "arguments": {"city": "12"}})
XML = "<function=weather>\n<parameter=city>\n12\n</parameter>\n</function>"
FUNCTIONS = {"weather": {"properties": {"city": {"type": "string"}}}}


def parsed(pieces, **options):
    parser = AnswerParser(AnswerFormat(functions=FUNCTIONS, may_reason=True, **options))
    found = [*(each for piece in pieces for each in parser.push(piece)), *parser.finish()]
    texts = ["".join(text for kind, text in found if kind == name) for name in ("reasoning", "content")]
    return *texts, [each for each in found if isinstance(each, Call)]


@given(
    st.lists(
        st.sampled_from(
            ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, XML, "<", "a", " ", "\n"]
        ),
        max_size=10,
    ),
    st.booleans(),
    st.sampled_from([None, "tagged", "xml", "keyed", "bare"]),
)
def test_how_the_text_is_cut_changes_nothing(words, in_reasoning, call_format):
    text, options = "".join(words), {"starts_in_reasoning": in_reasoning, "call_format": call_format}
    assert parsed([text], **options) == parsed(text, **options) == parsed(words, **options)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("tagged", '<tool_call>{"name": "other"}</tool_call>'),
        ("tagged", '<tool_call>{"name": "wea'),
        ("bare", '{"a": 1}'),
        ("xml", f"<tool_call>{XML.replace('weather', 'other')}</tool_call>"),
        ("xml", f"<tool_call>{XML.replace('</parameter>', '')}</tool_call>"),
        ("xml", f"<tool_call>{XML[:-5]}"),
    ],
)
def test_what_is_no_call_stays_content(call_format, text):
    assert parsed(text, call_format=call_format) == ("", text, [])


def test_white_space_is_dropped_only_beside_tags():
    assert parsed("<think>\nSo.\n</think>\n\nYes <b> ", call_format="tagged") == ("So.", "Yes <b> ", [])
    assert parsed(" so.</think>Yes", starts_in_reasoning=True, continues_text=True) == (" so.", "Yes", [])


def test_llama_3_calls_its_arguments_parameters():
    text = CALL.replace("arguments", "parameters")
    assert parsed(text, call_format="bare") == ("", "", [Call("weather", {"city": "12"})])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "\n  a </parameter> b\n", "\n  a </parameter> b\n"),
        ({"type": "string"}, "", ""),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "None", "None"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, written, value):
    functions = {"f": {"properties": {"x": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}}}
    call = read_call(f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>", "xml", functions)
    assert json.dumps(call.arguments) == json.dumps({"x": value})
