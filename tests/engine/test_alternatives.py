"""Where a grammar offers fixed strings, the whole strings decide, and not their first tokens."""

import json
from collections import Counter
from enum import StrEnum
from typing import Literal

import numpy as np
import pydantic
import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

import foveal
from foveal.api.model import frontend_of
from foveal.engine.alternatives import Literals
from foveal.engine.scoring import Scoring, Spelling
from foveal.frontend.tool_grammars import call_grammar
from foveal.prompt.grammars import of_choices, of_schema
from tests.support.checkpoints import copy, edit_json
from tests.support.gemma_tokenizers import GEMMA_4, gemma_style_tokenizer
from tests.support.helpers import needs_published
from tests.support.labels import decoded_rows, log_softmax, logsumexp, spelt, tokens_starting
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.serving import serving, text_of

WORDS = ["xa", "xb", "xq", "zy", "jk"]


class Size(StrEnum):
    SMALL = "small"
    SMALLER = "smaller"


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"] | None = pydantic.Field(description='"cat" means any feline')
    sizes: list[Size]
    legs: Literal[2, 4, 40]
    name: str
    age: int = pydantic.Field(ge=2, le=4000)


@pytest.fixture(scope="module")
def text_model(llama):
    return foveal.load(llama, precision="int8", threads=1)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return hf.AutoTokenizer.from_pretrained(llama)


def found(model, grammar, written=""):
    vocabulary = frontend_of(model)._vocabulary
    matcher = LLMatcher(vocabulary.tokens, grammar.lark)
    assert matcher.consume_tokens(
        list(vocabulary.index.spell(written)) if isinstance(written, str) else written
    )
    literals = Literals(grammar.lark, vocabulary.index, vocabulary.stops)
    return {each.text for each in literals.alternatives(matcher)}


def test_fixed_strings_are_found_anywhere_in_a_schema_and_free_values_are_not(text_model):
    whole = '{"kind": null, "sizes": ["small"], "legs": 4, "name": "cat", "age": 2}'
    for after, expected in {
        '"kind":': {' "cat', ' "dog', " null"},
        '"kind": ': {'"cat', '"dog', "null"},
        '["': {"small", "smaller"},
        '"legs":': {" 2", " 4", " 40"},
        '"name":': set(),
        '"name": "': set(),
        '"age":': set(),
    }.items():
        assert found(text_model, of_schema(Pet), whole[: whole.index(after) + len(after)]) == expected, after
    union = {"anyOf": [{"const": "cat"}, {"const": "dog"}, {"type": "string", "pattern": "^cat[a-z]$"}]}
    assert not found(text_model, of_schema(union))


def test_a_forced_call_has_choices_of_tools_and_of_values(text_model):
    schema = {"type": "object", "properties": {"size": {"enum": ["big", "bigger"], "type": "string"}}}
    tools = dict.fromkeys(["feed", "fetch"], schema | {"required": ["size"]})
    xml, bare = (call_grammar(tools, each, text_model._prompts.tokenizer) for each in ("xml", "bare"))
    call = "<tool_call>\n<function=feed>\n<parameter=size>\n"
    assert found(text_model, xml, call) == {"big", "bigger"}
    assert {each.strip(' "') for each in found(text_model, bare, '{"name":')} == {"feed", "fetch"}
    assert found(text_model, bare, '{"name": "feed", "arguments": {"size": "') == {"big", "bigger"}


@needs_published
def test_a_value_between_control_tokens_is_scored(llama, tmp_path):
    tokenizer = gemma_style_tokenizer(GEMMA_4[0])
    tokenizer.save_pretrained(checkpoint := copy(llama, tmp_path / "delimited"))
    edit_json(checkpoint / "generation_config.json", eos_token_id=tokenizer.eos_token_id)
    model = foveal.load(checkpoint, precision="f32", threads=1)
    schema = {"type": "object", "properties": {"size": {"enum": ["big", "bigger"]}}, "required": ["size"]}
    grammar = call_grammar(dict.fromkeys(["feed", "fetch"], schema), "delimited", model._prompts.tokenizer)
    for written, expected in [("", {"feed", "fetch"}), ('feed{size:<|"|>', {"big", "bigger"})]:
        ids = tokenizer.encode("<|tool_call>call:" + written, add_special_tokens=False)
        assert found(model, grammar, ids) == expected


@settings(max_examples=40)
@given(st.sets(st.text('ab "\\\n.é🙂<', max_size=4), min_size=2, max_size=6))
def test_any_strings_are_found_whole(text_model, texts):
    assert found(text_model, of_choices(sorted(texts))) == texts
    in_json = found(text_model, of_schema({"enum": sorted(texts)}))
    assert {json.loads(each if is_json(each) else each + '"') for each in in_json} == texts


def is_json(text):
    try:
        return json.loads(text) is not None
    except ValueError:
        return False


@settings(max_examples=40)
@given(
    st.sets(st.lists(st.integers(0, 2), max_size=4).map(tuple), min_size=2, max_size=30), st.integers(0, 99)
)
def test_dropping_unlikely_alternatives_never_drops_the_best(paths, seed):
    def row(path):
        return np.random.default_rng([seed, len(path), *path]).normal(0, 3, 4).astype(np.float32)

    paths = sorted(paths)
    exact = [sum(log_softmax(row(p[:at]))[each] for at, each in enumerate([*p, 3])) for p in paths]
    for margin in (0, np.inf):
        spellings = [Spelling(at, path, np.array([3])) for at, path in enumerate(paths)]
        scoring = Scoring(spellings, np.zeros(len(paths)), margin=margin, room=9)
        scoring.add((), [row(())])
        while scoring.paths:
            path = scoring.paths[0]
            scoring.add(path, [row(path[: at + 1]) for at in range(len(path))])
        assert scoring.scores.argmax() == np.argmax(exact)
    np.testing.assert_allclose(scoring.scores, exact, atol=1e-4)


def enum_scores(model, tokenizer, prompt):
    """Of each of WORDS as a JSON string, from ordinary decoding, and of its first letter alone."""
    quote = tokenizer.encode('"', add_special_tokens=False)
    rows, ends = decoded_rows(model, prompt, before=quote), tokens_starting(tokenizer, '"')
    whole = [logsumexp([spelt(rows, tokenizer, x, ends) for x in (w, w.capitalize())]) for w in WORDS]
    return np.array(whole), rows([])[0][tokenizer.convert_tokens_to_ids([each[0] for each in WORDS])]


def test_an_enum_gives_the_likeliest_whole_string(text_model, tokenizer):
    differs = 0
    for prompt in ("Hi", "What is it?", "A cat", "mats", "user says", "picture"):
        whole, first = enum_scores(text_model, tokenizer, prompt)
        assert text_model.generate(prompt, schema={"enum": WORDS}).parsed == WORDS[whole.argmax()]
        differs += first[whole.argmax()] < first.max()
    assert differs, "the first letter would have decided alike"


def test_samples_follow_the_tempered_probabilities_and_their_seeds(text_model, tokenizer):
    expected = 200 * np.exp(log_softmax(enum_scores(text_model, tokenizer, "Hi")[0] / 2))
    options = {"schema": {"enum": WORDS}, "temperature": 2}
    answers = dict(text_model.batch([{"prompt": "Hi", "seed": seed} for seed in range(200)], **options))
    counts = Counter(each.parsed for each in answers.values())
    chi_squared = (([counts[each] for each in WORDS] - expected) ** 2 / expected).sum()
    assert chi_squared < 18.47  # which chance passes once in 1,000 times, with four degrees of freedom
    for seed in range(5):
        assert text_model.generate("Hi", seed=seed, **options).text == answers[seed].text
        assert text_model.generate("Hi", seed=seed, top_k=1, **options).parsed == WORDS[expected.argmax()]


@pytest.mark.parametrize("kind", ["plain", pytest.param("recurrent", marks=pytest.mark.proof)])
def test_guesses_streams_and_logprobs_are_as_without_scoring(kind, llama, tmp_path):
    source = llama if kind == "plain" else qwen3_5_checkpoint(tmp_path, "qwen3_5_text")
    model, unguessed = (foveal.load(source, precision="int8", prompt_lookup=on) for on in (True, False))
    item = {"type": "object", "properties": {"word": {"enum": WORDS}}, "required": ["word"]}
    schema = {"type": "array", "items": item | {"additionalProperties": False}, "minItems": 4, "maxItems": 4}
    options = {"schema": schema, "temperature": 1, "seed": 1, "logprobs": True}
    expected = unguessed.generate("Hi", **options)
    with model.stream("Hi", draft=expected.text, **options) as stream:
        assert "".join(stream) == expected.text
        assert stream.answer.logprobs == expected.logprobs and stream.answer.accepted_draft_tokens
    rows = unguessed._forced("Hi", (), {}, expected.token_ids)
    own = [log_softmax(row)[token] for row, token in zip(rows, expected.token_ids, strict=True)]
    np.testing.assert_allclose([each.logprob for each in expected.logprobs], own, atol=1e-5)


def test_an_enum_at_the_end_of_the_context_is_cut(llama):
    prompt_tokens = foveal.load(llama, precision="int8").generate("Hi", max_tokens=1).prompt_tokens
    for room in (1, 2, 3):
        model = foveal.load(llama, precision="int8", context=prompt_tokens + room)
        answer = model.generate("Hi", schema={"enum": ["xxxxxx", "zzzzzz"]})
        assert (answer.finish_reason, len(answer.token_ids)) == ("length", room + 1)


def test_an_enum_too_large_to_score_gives_a_warning(text_model, monkeypatch):
    monkeypatch.setattr("foveal.engine.alternatives._MOST_BYTES", 5)
    answer = text_model.generate("Hi", schema={"enum": WORDS})
    assert answer.parsed in WORDS and "token by token" in answer.warnings[0]


def test_guided_choice_agrees_with_choice_and_obeys_a_bias(text_model, tokenizer):
    labels = [*WORDS, "xa b"]
    with serving(text_model) as served:
        asked = {"extra_body": {"guided_choice": labels}}
        for prompt in ("Hi", "What is it?", "A cat"):
            best = text_model.generate(prompt, choice=labels).text
            assert text_of(served.chat(prompt, **asked)) == best
            assert text_of(served.chat(prompt, stream=True, **asked)) == best
        banned = {tokenizer.convert_tokens_to_ids(best[1]): -100}
        assert best[1] not in text_of(served.chat(prompt, logit_bias=banned, **asked))
