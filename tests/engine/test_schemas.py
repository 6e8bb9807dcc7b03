"""Answers that are made to fit a JSON schema. A random model would leave it at any chance."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import foveal
from tests.support.checkpoints import noise
from tests.support.helpers import assert_refused, cli
from tests.support.schemas import SCHEMAS, WORD


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_every_answer_that_finishes_validates(precision, vlm):
    requests = [{"prompt": "Hi", "schema": SCHEMAS[seed % len(SCHEMAS)], "seed": seed} for seed in range(100)]
    answers = dict(foveal.load(vlm, precision=precision).batch(requests, temperature=1, max_tokens=150))
    whole = {at: each for at, each in answers.items() if each.finish_reason == "stop"}
    assert len(whole) > 80 and len({each.text for each in whole.values()}) > 50
    for at, each in whole.items():
        jsonschema.validate(json.loads(each.text), requests[at]["schema"])
        assert each.parsed == json.loads(each.text)


def test_a_pydantic_model_and_an_answer_that_is_cut(model):
    answer = model.generate("What is it?", [noise(40, 40)], schema=Pet)
    assert answer.parsed == Pet.model_validate_json(answer.text)
    cut = model.generate("What is it?", schema=Pet, max_tokens=3)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


def test_a_schema_that_cannot_be_kept_is_refused(model):
    class Picky(Pet):
        @pydantic.field_validator("age")
        @classmethod
        def never(cls, age):
            raise ValueError("too old")

    deep = WORD
    for _ in range(70):
        deep = {"type": "array", "items": deep}
    for options, words in [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 4}}, "cannot be enforced"),
        ({"schema": {"$ref": "#/$defs/absent"}}, "cannot be enforced"),
        ({"schema": deep}, "nested more than 64"),
        ({"schema": {"enum": ["x" * 1000] * 2000}}, "over the limit"),
        ({"schema": "pet.json"}, "a JSON object or a pydantic model"),
        ({"schema": Pet, "stop": "}"}, "stop string"),
        ({"schema": Picky}, "too old"),
    ]:
        with pytest.raises(foveal.RequestError, match=words):
            model.generate("Hi", **options)


def test_the_flag(folder, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMAS[0]), encoding="utf-8-sig")
    jsonschema.validate(json.loads(cli("run", "Hi", "-m", folder, "--schema", path).stdout), SCHEMAS[0])
    path.write_text("{'type': 'object'}")
    assert_refused(cli("run", "Hi", "-m", folder, "--schema", path), "schema.json is not JSON")
