"""`choice`: whole labels are scored over one reading of the prompt, on every runner and kind of state."""

import json
import pickle

import numpy as np
import pytest
import transformers as hf
from PIL import Image

import foveal
from foveal.options import DEFAULT_MODEL
from tests.support.checkpoints import copy, noise
from tests.support.dictation import dictate
from tests.support.engine import count_work
from tests.support.gemma_checkpoints import SMALL, gemma_checkpoint
from tests.support.helpers import cli
from tests.support.labels import decoded_rows, label_logprobs, transformers_rows
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.remote_checkpoints import VIDEOCHAT, compressing

LABELS = ["cat", "cat food", "catalogue", "fox", "picture", "user"]
PICTURE = noise(40, 40)
TOLERANCE = 2e-3  # of a log-probability: a few logits within 1e-3 at worst, and spellings below 1e-4 left out
proof = pytest.mark.proof


def logs(answer):
    return np.log(list(answer.choices.values()))


def test_probabilities_match_transformers_and_the_prompt_is_read_once(vlm, model):
    oracle, work = Oracle(vlm), count_work(model)
    answer = model.generate("What is it?", [PICTURE], choice=LABELS, detail="low")
    rows = transformers_rows(oracle, [user_turn("What is it?", [PICTURE])], do_image_splitting=False)
    expected = label_logprobs(rows, oracle.processor.tokenizer, LABELS, model._manifest.stop_token_ids)
    np.testing.assert_allclose(logs(answer), expected, rtol=0, atol=TOLERANCE)
    assert list(answer.choices) == LABELS
    assert (answer.text, answer.finish_reason) == (LABELS[expected.argmax()], "stop")
    assert work["passes"] == 1
    assert sum(tokens - logits for _, tokens, logits in work["runs"]) == answer.prompt_tokens - 1


@pytest.mark.parametrize(
    ("kind", "runner"),
    [
        ("plain", "paged"),
        pytest.param("plain", "static", marks=proof),
        ("recurrent", "paged"),
        pytest.param("recurrent", "stock", marks=proof),
        pytest.param("window", "paged", marks=proof),
        pytest.param("window", "stock", marks=proof),
        pytest.param("hico", "paged", marks=proof),
        pytest.param("hico", "stock", marks=proof),
        pytest.param("qwen2_vl", "paged", marks=proof),
        pytest.param("qwen2_vl", "static", marks=proof),
    ],
)
def test_each_runner_and_state_gives_what_decoding_gives(kind, runner, vlm, qwen, tmp_path):
    source = {
        "plain": lambda: vlm,
        "recurrent": lambda: qwen3_5_checkpoint(tmp_path / "source"),
        "window": lambda: gemma_checkpoint(tmp_path / "source", SMALL),
        "hico": lambda: compressing(qwen(VIDEOCHAT), tmp_path),
    }.get(kind, lambda: qwen(kind))()
    options = {"precision": "int8" if runner == "paged" else "f32"}
    if runner == "static":
        options |= {"target": "static", "context_buckets": [512], "prefill_chunk": 32, "batch_sizes": [1, 3]}
    folder = foveal.export(source, tmp_path / "folder", **options)
    labels = [*LABELS[:4], "z" * 70] if kind == "window" else LABELS[:4]  # longer than one step of scoring
    prompt = "What is this? " * (9 if kind == "window" else 2)
    model, tokenizer = foveal.load(folder, max_batch=3, threads=1), hf.AutoTokenizer.from_pretrained(source)
    assert model._engine.graphs.packs == (runner == "paged")
    rows = decoded_rows(model, prompt, [PICTURE])
    expected = label_logprobs(rows, tokenizer, labels, model._manifest.stop_token_ids)

    asked = {"prompt": prompt, "media": [PICTURE], "choice": labels}
    other = {"prompt": "Tell me more. " * 3, "max_tokens": 12, "temperature": 0}
    plain = model.generate(**other).token_ids
    bare = foveal.load(folder, max_batch=1, cache_mb=0, threads=1)
    together = dict(model.batch([asked, other, asked]))
    for answer in (bare.generate(**asked), together[0], together[2], model.generate(**asked)):
        np.testing.assert_allclose(logs(answer), expected, rtol=0, atol=TOLERANCE)
    assert together[1].token_ids == plain
    assert not bare._engine.graphs.state.lengths, "a copy of the state was not freed"
    if runner == "paged":
        assert bare.generate(**asked).choices == together[0].choices

    bare._engine.graphs.state.fork = lambda *_: False  # as if there were no memory for a copy
    if kind in ("recurrent", "window"):
        with pytest.raises(foveal.RequestError, match="no memory left"):
            bare.generate(**asked)
    else:
        np.testing.assert_allclose(logs(bare.generate(**asked)), expected, rtol=0, atol=TOLERANCE)


@proof
def test_probabilities_match_transformers_on_real_weights():
    from matplotlib.cbook import get_sample_data

    picture, labels = Image.open(get_sample_data("grace_hopper.jpg")), ["woman", "woman in uniform", "food"]
    oracle, model = Oracle(DEFAULT_MODEL), foveal.load(DEFAULT_MODEL, precision="f32", threads=1)
    answer = model.generate("What is this?", [picture], choice=labels, detail="low")
    rows = transformers_rows(oracle, [user_turn("What is this?", [picture])], do_image_splitting=False)
    expected = label_logprobs(rows, oracle.processor.tokenizer, labels, model._manifest.stop_token_ids)
    print(answer.choices, abs(logs(answer) - expected).max())
    np.testing.assert_allclose(logs(answer), expected, rtol=0, atol=TOLERANCE)


def test_labels_that_are_awkward(model):
    labels = ["<|im_end|>", "<image>", " cat", "cat", "Cat", "cat", 'a "b"\n', "1", "1.5", "안녕 🙂", "(A)"]
    answer = model.generate("Hi", choice=labels, temperature=2)
    assert list(answer.choices) == list(dict.fromkeys(labels))
    assert min(answer.choices.values()) > 0 and sum(answer.choices.values()) == pytest.approx(1)
    assert answer.text == max(answer.choices, key=answer.choices.get)
    assert model.generate("Hi", choice=labels, max_tokens=1).choices == answer.choices
    controls = model._prompts.tokenizer.special_tokens
    for label in labels:
        with model.stream("Hi", choice=[label]) as stream:
            assert list(stream) == [label]
            assert (stream.answer.choices, stream.answer.finish_reason) == ({label: 1}, "stop")
            assert not controls.keys() & stream.answer.token_ids[:-1]


def test_a_hundred_labels_keep_their_odds(model):
    labels = [f"{word} {number}" for word in ("cat", "mats") for number in range(50)]
    many, few = (model.generate("Hi", choice=each) for each in (labels, labels[::33]))
    np.testing.assert_allclose(np.diff(logs(many)[::33]), np.diff(logs(few)), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("prompt_opens", [True, False])
def test_labels_are_scored_after_the_reasoning(prompt_opens, llama, tmp_path, monkeypatch):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint := copy(llama, tmp_path / "reasons"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "{# </think> #}" + "<think>" * prompt_opens
    tokenizer.save_pretrained(checkpoint)
    model, thought = foveal.load(checkpoint, precision="f32"), "<think>" * (not prompt_opens) + "Hm</think>"
    rows = decoded_rows(model, "Hi", before=tokenizer.encode(thought, add_special_tokens=False))
    expected = label_logprobs(rows, tokenizer, LABELS[:3], [2], leads=("", "\n", "\n\n"))
    dictate(monkeypatch, tokenizer, thought, then_ends=False)
    answer = model.generate("Hi", choice=LABELS[:3])
    np.testing.assert_allclose(logs(answer), expected, rtol=0, atol=TOLERANCE)
    assert (answer.reasoning, answer.text) == ("Hm", LABELS[expected.argmax()])
    cut = model.generate("Hi", choice=LABELS, max_tokens=2)
    assert (cut.text, cut.choices, cut.finish_reason) == ("", {}, "length")


def test_scoring_goes_on_after_a_pause_and_a_cancelled_one_frees_its_state(folder):
    model = foveal.load(folder, cache_mb=0)
    engine, expected = model._engine, model.generate("Hi", choice=LABELS)
    graphs, run = engine.graphs, engine.graphs.run

    def fails_once(*arguments, **options):
        graphs.run = run
        raise MemoryError

    with model.stream("Hi", choice=LABELS) as stream, model.stream("Ho", choice=LABELS) as dropped:
        engine.run_until(lambda: stream._job.scoring and dropped._job.scoring)
        graphs.run = fails_once
        engine.step()
        assert not stream._job.is_running
        dropped.close()
        np.testing.assert_allclose(logs(stream.answer), logs(expected), rtol=0, atol=1e-4)
    assert not graphs.state.lengths


def test_wrong_labels_are_refused(folder):
    model = foveal.load(folder, context=40)
    for options, words in [
        ({"choice": []}, "choice"),
        ({"choice": "cat"}, "choice"),
        ({"choice": ["cat", ""]}, "choice"),
        ({"choice": [str(each) for each in range(1001)]}, "1000"),
        ({"choice": LABELS, "schema": {"type": "object"}}, "Leave out schema"),
        ({"choice": ["cat", "z" * 40]}, "Shorten the label"),
    ]:
        with pytest.raises(foveal.RequestError, match=words):
            model.generate("Hi", **options)


def test_the_flag_and_a_line_of_a_batch(folder, model, tmp_path):
    expected = model.generate("Hi", choice=["cat", "fox"])
    flags = ["-m", folder, "--choice", "cat", "--choice", "fox"]
    assert cli("run", "Hi", *flags).stdout == expected.text + "\n"
    assert json.loads(cli("run", "Hi", *flags, "--json").stdout)["choices"] == pytest.approx(expected.choices)
    (lines := tmp_path / "in.jsonl").write_text(
        json.dumps({"id": 1, "prompt": "Hi", "choice": ["cat", "fox"]})
    )
    cli("run", "--batch", lines, "-o", tmp_path / "out.jsonl", "-m", folder)
    assert json.loads((tmp_path / "out.jsonl").read_text())["choices"] == pytest.approx(expected.choices)


def test_an_answer_pickled_before_there_were_labels_has_none(model):
    del vars(answer := model.generate("Hi", max_tokens=1))["choices"]
    assert pickle.loads(pickle.dumps(answer)).choices == {}


@pytest.mark.parametrize("key", ["a", "kind", "label", "category"])
def test_a_rejected_guess_does_not_keep_a_recurrent_model_from_scoring(key, guessing):
    schema = {"type": "object", "properties": {key: {"enum": ["cat", "fox"]}}, "required": [key]}
    closed = schema | {"additionalProperties": False}
    with guessing.stream(f'Answer like {{"{key}": "cat"}}.', schema=closed, max_tokens=80) as stream:
        for _ in range(100):
            if not stream._job.outcome:
                guessing._engine.step()
        assert stream._job.outcome == "stop"


@pytest.fixture(scope="module")
def guessing(tmp_path_factory):
    return foveal.load(qwen3_5_checkpoint(tmp_path_factory.mktemp("guessing")), prompt_lookup=True)
