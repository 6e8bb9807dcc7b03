"""A schema that would overflow llguidance's stack is refused, and large ordinary ones are not."""

import json
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response

from foveal.errors import RequestError
from foveal.prompt import schema_depth
from foveal.prompt.grammars import json_rule, of_schema


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def holding(*values):
    return {"type": "object", "properties": {f"p{at}": each for at, each in enumerate(values)}}


def arrays(value, depth=40):
    return arrays({"type": "array", "items": value}, depth - 1) if depth else value


def chain(count, wrap=holding, last=None):
    definitions = [(f"d{at}", wrap(ref(f"d{at + 1}"))) for at in range(count)]
    random.Random(0).shuffle(definitions)
    return {"$defs": dict(definitions) | {f"d{count}": last or {"type": "null"}}, **ref("d0")}


def spelt_differently(count):
    """One definition, which refers to itself with other letters of its name escaped each time."""
    names = ("".join("%61" if at >> bit & 1 else "a" for bit in range(12)) for at in range(count))
    return {"$defs": {"a" * 12: holding(*map(ref, names))}, **ref("a" * 12)}


def by_anchors(count):
    definitions = {
        f"d{at}": {"$anchor": f"a{at}", **holding({"$ref": f"#a{(at + 1) % count}"})} for at in range(count)
    }
    return {"$defs": definitions, "$ref": "#a0"}


SHAPES = {
    "objects": chain,
    "bare": lambda count: chain(count, lambda each: each),
    "arrays": lambda count: chain(count // 20, arrays),
    "unions": lambda count: chain(count, lambda each: {"anyOf": [each, {"type": "null"}]}),
    "ring": lambda count: chain(count, last=holding(ref("d0"))),
    "back to the start": lambda count: chain(count, lambda each: holding(ref("d0"), each)),
    "named definitions": lambda count: chain(count, lambda each: {"properties": {"definitions": each}}),
    "wide": lambda count: holding(*[{}] * (20 * count)),
    "wide constant": lambda count: {"const": {"$defs": dict.fromkeys(map(str, range(20 * count)))}},
    "merged": lambda count: {
        "allOf": [{"properties": {f"{a}{b}": {} for b in range(5 * count)}} for a in "abcd"]
    },
    "wide and deep": lambda count: chain(count // 4, lambda each: holding(*[{}] * 200, each)),
    "spellings": spelt_differently,
    "anchors": by_anchors,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_deep_schema_is_refused_before_llguidance_sees_it(shape):
    with pytest.raises(RequestError, match="more than 384 levels deep"):
        json_rule(SHAPES[shape](1000))


@pytest.mark.proof
def test_the_deepest_schemas_that_pass_fit_a_small_stack():
    def largest(shape):
        low, high = 1, 1000
        while high - low > 1:
            try:
                json_rule(shape(middle := (low + high) // 2))
                low = middle
            except RequestError:
                high = middle
        return json_rule(shape(low))

    program = (
        "import json, sys, threading; from llguidance import LLMatcher; threading.stack_size(2 << 20)\n"
        "for rule in json.load(sys.stdin):\n"
        "    run = lambda: print(LLMatcher.validate_grammar('start: ' + rule) or 'compiled')\n"
        "    (thread := threading.Thread(target=run)).start(); thread.join()"
    )
    rules = json.dumps(list(map(largest, SHAPES.values())))
    ran = subprocess.run(
        [sys.executable, "-c", program], input=rules, text=True, capture_output=True, timeout=120
    )
    assert (ran.returncode, ran.stdout.split()) == (0, ["compiled"] * len(SHAPES))


def test_large_ordinary_schemas_pass():
    kinds = [f"d{at}" for at in range(400)]
    flat = {name: holding({"type": "string"}, ref("shared")) for name in kinds} | {"shared": {"type": "null"}}
    of_schema({"$defs": flat, **holding(*map(ref, kinds))})
    syntax = {name: holding(ref("any"), arrays(ref("any"), 1)) for name in kinds}
    of_schema({"$defs": syntax | {"any": {"anyOf": list(map(ref, kinds))}}, **ref("any")})
    of_schema(chain(100))
    published = Response.model_json_schema()
    assert len(published["$defs"]) > 200
    json_rule(published)


@given(st.lists(st.sets(st.integers(0, 6)), min_size=7, max_size=7))
def test_no_bound_is_below_the_longest_chain(links):
    def levels(path):
        return max((2 + levels([*path, each]) for each in links[path[-1]] if each not in path), default=1)

    definitions = {str(at): holding(*map(ref, each)) for at, each in enumerate(links)}
    assert min(schema_depth._bounds({"$defs": definitions, **ref(0)})) >= 1 + levels([0])
