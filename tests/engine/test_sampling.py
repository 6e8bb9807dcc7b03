import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from foveal.checkpoint.text import Generation
from foveal.engine.sampling import NoRepeatNgram, Sampler, Sampling
from foveal.errors import RequestError


@given(
    seed=st.integers(0, 10_000),
    temperature=st.floats(0.1, 3),
    top_k=st.integers(1, 300),
    top_p=st.floats(0.05, 1),
    min_p=st.floats(0, 0.9),
    penalty=st.floats(0.5, 2),
)
def test_chances_are_those_of_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    random = np.random.default_rng(seed)
    logits, prompt = 3 * random.standard_normal(200, np.float32), random.integers(0, 200, 30)
    steps = [
        hf.RepetitionPenaltyLogitsProcessor(penalty),
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    scores = hf.LogitsProcessorList(steps)(torch.tensor(prompt)[None], torch.tensor(logits).double()[None])
    settings = Sampling(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty
    )
    np.testing.assert_allclose(
        Sampler(settings, prompt).probabilities(logits), scores.softmax(-1)[0], atol=1e-5
    )


def draws(count, logits=(2, 1, 0), **settings):
    sampler = Sampler(Sampling(**settings), prompt=[0])
    return [sampler(np.float32(logits)) for _ in range(count)]


def test_draws_follow_the_chances_and_the_seed():
    tokens = draws(4000, np.log([0.6, 0.3, 0.1]), temperature=1, seed=1)
    assert np.bincount(tokens) / 4000 == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert (
        draws(50, temperature=1, seed=1)
        == draws(50, temperature=1, seed=1)
        != draws(50, temperature=1, seed=2)
    )
    assert draws(5, temperature=1e-320) == [0] * 5


def test_presence_counts_once_and_frequency_each_time():
    assert draws(4, presence_penalty=1.5) == [0, 1, 0, 0]
    assert draws(4, frequency_penalty=0.6) == [0, 0, 1, 0]


def test_a_checkpoint_samples_only_if_it_says_so():
    assert Generation(temperature=0.7, top_p=0.8).sampling == {"temperature": 0, "top_p": 0.8}
    assert Generation(do_sample=True, temperature=0.7).sampling == {"temperature": 0.7, "top_k": 50}


@given(seed=st.integers(0, 10_000), size=st.integers(1, 5))
def test_ngrams_are_banned_as_in_transformers_with_no_prompt(seed, size):
    random, seen, answer = np.random.default_rng(seed), [], []
    choose = NoRepeatNgram(lambda logits: seen.append(logits) or int(logits.argmax()), size)
    for _ in range(30):
        logits = random.standard_normal(40, np.float32) + 9 * (np.arange(40, dtype=np.float32) < 2)
        ids = torch.tensor([answer], dtype=torch.long)
        expected = hf.NoRepeatNGramLogitsProcessor(size)(ids, torch.tensor(logits)[None])[0]
        answer.append(choose(logits))
        np.testing.assert_array_equal(seen[-1], expected)


def test_a_ban_that_leaves_no_token_is_an_error():
    choose, only_one = NoRepeatNgram(Sampler(Sampling(), []), 2), np.float32([0, -np.inf])
    assert [choose(only_one), choose(only_one)] == [0, 0]
    with pytest.raises(RequestError, match="no_repeat_ngram_size 2"):
        choose(only_one)
