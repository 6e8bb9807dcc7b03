"""The parser and the grammar of calls whose strings lie between delimiters, with no model."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from foveal.engine.constraints import Constrained, Reasoning, Vocabulary
from foveal.frontend.parsing import AnswerFormat, AnswerParser
from foveal.frontend.tool_calls import Call
from foveal.frontend.tool_grammars import call_grammar
from foveal.prompt.grammars import of_schema
from foveal.prompt.marks import AS_TOKEN, TOKEN_MARKS
from foveal.prompt.tokenizer import Tokenizer
from tests.support.gemma_tokenizers import gemma_style_tokenizer

OPEN, CLOSE, START, END, QUOTE = (tag + AS_TOKEN for tag in TOKEN_MARKS)
CALL = f"{START}call:f{{a:{QUOTE}1{QUOTE}}}{END}"
EOS = 1


def parsed(pieces, **options):
    answer_format = {"has_channel": True, "may_reason": True, "call_format": "delimited"} | options
    parser = AnswerParser(AnswerFormat(functions={"f": {}}, **answer_format))
    found = [*(each for piece in pieces for each in parser.push(piece)), *parser.finish()]
    texts = ["".join(text for kind, text in found if kind == name) for name in ("reasoning", "content")]
    return *texts, [each.arguments for each in found if isinstance(each, Call)]


def call_with(arguments):
    """In `arguments`, an apostrophe stands for the delimiter."""
    return START + "call:f" + arguments.replace("'", QUOTE) + END


@given(
    st.lists(
        st.sampled_from(
            [OPEN, CLOSE, START, END, QUOTE, CALL, *TOKEN_MARKS[:3], "thought", "tho", "<", " ", "\n"]
        ),
        max_size=10,
    ),
    st.booleans(),
    st.sampled_from([None, "delimited"]),
)
def test_how_the_text_is_cut_changes_nothing(words, in_reasoning, call_format):
    text, options = "".join(words), {"starts_in_reasoning": in_reasoning, "call_format": call_format}
    assert (whole := parsed([text], **options)) == parsed(text, **options) == parsed(words, **options)
    assert AS_TOKEN not in whole[0] + whole[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{OPEN}thought\nSo.\n{CLOSE}Yes ", ("So.", "Yes ", [])),
        (f"{OPEN}thought\n{CLOSE}Yes", ("", "Yes", [])),
        (f"{OPEN}So.{CLOSE}Yes", ("So.", "Yes", [])),
        (f"{OPEN}tho", ("", "", [])),
        (f"{CLOSE}Yes", ("", "Yes", [])),
        (f"{OPEN}thought\nSo.{CALL}", ("So.", "", [{"a": "1"}])),
        (f"Wait.{CALL}{OPEN}thought\nSo.{CLOSE}{CALL}", ("So.", "Wait.", [{"a": "1"}] * 2)),
        ("<|channel>thought is a tag, as <think> is", ("", "<|channel>thought is a tag, as <think> is", [])),
        (
            call_with("{ a b : [ 'x:1' , -2.5e3 ] ,\n'c:': {} }"),
            ("", "", [{"a b": ["x:1", -2500], "c:": {}}]),
        ),
        (call_with('{"a": "{b:\\"", c:null}'), ("", "", [{"a": '{b:"', "c": None}])),
    ],
    ids=ascii,
)
def test_the_parts_of_an_answer(text, expected):
    assert parsed(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *map(call_with, ["{a:'b}", "{a:b}", "{a:12:30}", "{a:NaN}", "{a:1", "{a:1}}", "[1]", '{a:"\'"}']),
        call_with("{a:" + "[" * 5000 + "]" * 5000 + "}"),
        CALL.replace(":f", ":other"),
        CALL[:-20],
    ],
    ids=lambda text: ascii(text[13:40]),
)
def test_what_is_no_call_stays_content(text):
    assert parsed([text]) == ("", text.replace(AS_TOKEN, ""), [])


@cache
def vocabulary():
    ours = Tokenizer(tokenizers.Tokenizer.from_str(gemma_style_tokenizer().backend_tokenizer.to_str()))
    return ours, Vocabulary(ours.plain(), 384, [EOS])


def accepts(grammar, text):
    tokenizer, known = vocabulary()
    matcher = LLMatcher(known.tokens, grammar.lark, log_level=0)
    for token in tokenizer.encode(text.replace(AS_TOKEN, "")):
        if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
            return False
    return matcher.is_accepting()


def object_of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def one(schema, **more):
    return object_of("x", x=schema) | more


INTEGER, STRING = {"type": "integer"}, {"type": "string", "maxLength": 3}
TREE = {"$defs": {"T": object_of(kids={"type": "array", "items": {"$ref": "#/$defs/T"}, "maxItems": 2})}}
# A schema, arguments that its grammar must take, and arguments that it must not.
GRAMMARS = {
    "no arguments": ({"type": "object", "additionalProperties": False}, ["{}"], ["{a:1}"]),
    "optional keys": (
        object_of(b=INTEGER, ab=INTEGER, a=INTEGER),
        ["{}", "{b:1}", "{a:1,b:2}", "{a:1,ab:2,b:3}"],
        ["{,b:1}", "{a:1,}", "{a:1,a:1}", "{c:1}"],
    ),
    "required keys": (
        object_of("B", c=INTEGER, B=INTEGER, a=INTEGER),
        ["{B:1}", "{a:1,B:2,c:3}"],
        ["{}", "{a:1,c:3}"],
    ),
    "odd keys": (object_of("a:b", "é f", **{"a:b": INTEGER, "é f": INTEGER}), ["{'a:b':1,é f:2}"], ["{}"]),
    "any string": (
        one({"type": "string"}),
        ["{x:''}", "{x:'a\n\n<td>\"\\ 🙂}'}"],
        ["{x:1}", "{x:'<|turn>'}"],
    ),
    "lengths": (one(STRING | {"minLength": 2}), ["{x:'é🙂'}"], ["{x:'a'}", "{x:'abcd'}"]),
    "enum": (
        one({"enum": ["1", "12", "", "\x7f", 1, None]}),
        ["{x:'1'}", "{x:'12'}", "{x:''}", "{x:1}", "{x:null}"],
        ["{x:12}"],
    ),
    "enum of two types": (one({"type": "string", "enum": ["a", 1]}), ['{x:"a"}'], ["{x:1}"]),
    "numbers": (
        one({"type": "number", "minimum": -1, "maximum": 5}),
        ["{x:-0.5}", "{x:5}"],
        ["{x:6}", "{x:'1'}"],
    ),
    "types": (
        one(STRING | {"type": ["string", "boolean", "integer"]}),
        ["{x:'a'}", "{x:true}", "{x:3}"],
        ["{x:null}"],
    ),
    "union": (
        one(
            {
                "anyOf": [
                    object_of("a", a=STRING),
                    object_of("a", a=INTEGER) | {"maxProperties": 1},
                    {"type": "null"},
                ]
            }
        ),
        ["{x:{a:'b'}}", '{x:{"a": 1}}', "{x:null}"],
        ["{x:{}}"],
    ),
    "array": (
        one({"type": "array", "items": STRING, "minItems": 2, "maxItems": 3}),
        ["{x:['a','b']}", "{x:['a','b','']}"],
        ["{x:[]}", "{x:['a']}", "{x:['a','b','c','d']}"],
    ),
    "recursion": (one({"$ref": "#/$defs/T"}, **TREE), ["{x:{kids:[{},{kids:[{}]}]}}"], ["{x:{kids:[1]}}"]),
    "map": ({"additionalProperties": INTEGER}, ["{}", "{é:1,b:2}"], ["{a:'b'}"]),
    "anything": (one({}), ["{x:[1.5,'a',{b:[null],c:{}},false]}"], ["{x:a}"]),
    "pattern": (
        object_of("x", "y", x={"type": "string", "pattern": "^[ab]$"}, y=STRING),
        ["{x:\"a\",y:'b'}"],
        ["{x:'c',y:''}"],
    ),
    "other references": (
        object_of("y", x=INTEGER, y={"$ref": "#/properties/x"}) | {"additionalProperties": False},
        ['{"y": 1}'],
        ["{}"],
    ),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_a_forced_call_is_written_as_the_model_knows_it(name):
    schema, right, wrong = GRAMMARS[name]
    grammar = call_grammar({"f": schema, "fg": one(STRING)}, "delimited", vocabulary()[0])
    assert [each for each in right + wrong if accepts(grammar, call_with(each))] == right


@pytest.mark.parametrize("name", GRAMMARS)
def test_whatever_the_grammar_lets_through_fits_the_schema(name):
    (tokenizer, known), schema = vocabulary(), GRAMMARS[name][0]
    grammar, random = call_grammar({"f": schema}, "delimited", tokenizer), np.random.default_rng(0)
    bias = np.zeros(384)  # towards the tokens that end something, so that calls are short
    bias[[tokenizer.token_id(each) for each in ('<|"|>', ":", ",", "]", "}")]] = 1.5
    bias[[tokenizer.token_id(each) for each in ("e", "<0x65>", "<0x45>")]] = -9  # 1e999 is no float
    for _ in range(10):
        chooser = Constrained(lambda logits: int(logits.argmax()), grammar, known, Reasoning())
        tokens = list(iter(lambda chooser=chooser: chooser(bias + random.normal(size=384)), EOS))
        ends = {tokenizer.token_id(tag) for tag in TOKEN_MARKS}
        text = b"".join(
            known.bytes_of(each) + AS_TOKEN.encode(errors="surrogatepass") * (each in ends) for each in tokens
        )
        _, content, (arguments,) = parsed([text.decode(errors="surrogatepass")])
        jsonschema.validate(arguments, schema)
        assert not content


def test_a_wide_schema_keeps_its_format_and_a_deep_one_is_written_in_json():
    chain = {str(at): object_of(x={"$ref": f"#/$defs/{at + 1}"}) for at in range(100)} | {"100": INTEGER}
    for schema, arguments in [
        (object_of(**{f"k{at}": {"type": "string"} for at in range(500)}), "{k1:'a',k99:'b'}"),
        (one({"$ref": "#/$defs/0"}, **{"$defs": chain}), '{"x": {}}'),
    ]:
        assert accepts(call_grammar({"f": schema}, "delimited", vocabulary()[0]), call_with(arguments))


def test_a_schema_takes_the_tokens_of_any_text():
    text = json.dumps({"x": " <td> 안🙂"}, ensure_ascii=False)
    assert accepts(of_schema(one({"type": "string"})), text)
    assert not accepts(of_schema(one({"type": "string"})), text.replace("<td>", "<|turn>"))
