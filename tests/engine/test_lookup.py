"""Prompt lookup takes fewer steps, and changes no answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.engine.lookup import Lookup
from foveal.runtime import kernels
from tests.support.checkpoints import noise
from tests.support.engine import count_work
from tests.support.remote_checkpoints import QWEN_VL_CONFIG, VIDEOCHAT, compressing

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="only Foveal's kernels make it exact")
tokens = st.lists(st.integers(0, 2), max_size=40)


@given(tokens, tokens, st.integers(0, 7))
def test_a_guess_follows_an_earlier_use_of_the_last_tokens(prompt, answer, most):
    lookup, text = Lookup(prompt), bytes(prompt)
    for token in answer:
        lookup.add(token)
        text += bytes([token])
        guess = bytes(lookup.guess(most))
        assert len(guess) <= most
        assert bool(guess) == bool(most and len(text) > 3 and text[-3:] in text[:-1])
        assert text[-3:] + guess in text


def forced(model, messages, answer):
    work = count_work(model)
    return model._forced(messages, [], {}, answer), sum(rows > 0 for _, _, rows in work["runs"])


@needs_kernels
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", VIDEOCHAT])
def test_every_logit_is_the_same_after_right_and_wrong_guesses(kind, qwen, film, tmp_path):
    checkpoint = compressing(qwen(kind), tmp_path) if kind == VIDEOCHAT else qwen(kind)
    messages = [
        {"role": "user", "content": [{"type": "video", "video": film}, {"type": "text", "text": "Hi"}]}
    ]
    answer = [*range(40, 60)] * 2 + [*range(40, 45), 70, *range(46, 60), 71] + [*range(40, 50)]
    (ours, steps), (plain, plain_steps) = (
        forced(foveal.load(checkpoint, prompt_lookup=each), messages, answer) for each in (None, False)
    )
    assert all((one == other).all() for one, other in zip(ours, plain, strict=True))
    assert steps < plain_steps - 20


@needs_kernels
def test_and_where_the_queries_are_scaled_by_their_position(qwen):
    prompt, answer = "a cat " * (QWEN_VL_CONFIG["seq_length"] // 2), [*range(40, 60)] * 4
    (ours, steps), (plain, _) = (
        forced(foveal.load(qwen("qwen_vl"), prompt_lookup=each), prompt, answer) for each in (None, False)
    )
    assert steps < 40
    assert all((one == other).all() for one, other in zip(ours, plain, strict=True))


@needs_kernels
def test_a_real_model_copies_in_fewer_steps_and_stops_in_the_same_place():
    text = "def area(width, height):\n    if width < 0 or height < 0:\n        raise ValueError(width)\n"
    requests = [
        {"prompt": f"Repeat this code exactly:\n{text * 2}", "max_tokens": 60, "temperature": 0} | more
        for more in ({}, {"max_tokens": 23}, {"stop": "raise"}, {"temperature": 0.7, "seed": 1})
    ]
    results, steps = [], []
    for lookup in (True, False):
        model = foveal.load("HuggingFaceTB/SmolLM2-135M-Instruct", prompt_lookup=lookup)
        work = count_work(model)
        answers = [model.generate(**request) for request in requests]
        steps.append(len(work["runs"]))
        answers += [answer for _, answer in sorted(model.batch(requests[:3]))]
        results.append([(each.text, each.token_ids, each.finish_reason) for each in answers])
    assert results[0] == results[1]
    assert steps[0] < 0.7 * steps[1]


def test_it_is_off_unless_asked_for_where_rounding_could_differ(folder, qwen):
    for model in (foveal.load(folder), foveal.load(qwen("qwen3_vl_moe"))):
        assert forced(model, "Hello", [*range(50, 58)] * 5)[1] == 40
    ours, plain = (foveal.load(folder, prompt_lookup=each) for each in (True, None))
    assert forced(ours, "Hello", [*range(50, 58)] * 5)[1] < 20
    request = {"prompt": "A cat. " * 9, "media": [noise(40, 40)], "max_tokens": 80, "temperature": 0}
    requests = [request, request | {"prompt": "Hi", "max_tokens": 9}, request | {"prompt": "A dog. " * 4}]
    ours, plain = ([answer.token_ids for _, answer in sorted(each.batch(requests))] for each in (ours, plain))
    assert ours == plain
