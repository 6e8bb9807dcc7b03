"""Python, the command line and the server give the same answers to the same options."""

import json
import pickle

import numpy as np
import openai
import pytest
import torch

import foveal
from tests.support.checkpoints import noise
from tests.support.helpers import assert_refused, cli
from tests.support.serving import serving

SAMPLED = {"max_tokens": 5, "temperature": 1.5, "seed": 7}


def test_log_probabilities_are_the_softmax_of_the_logits(model):
    answer = model.generate("Hi", top_logprobs=3, repetition_penalty=2, **SAMPLED)
    expected = torch.tensor(np.array(model._forced("Hi", [], {}, answer.token_ids))).log_softmax(-1)
    assert [each.token_id for each in answer.logprobs] == answer.token_ids
    for found, row in zip(answer.logprobs, expected, strict=True):
        assert found.logprob == pytest.approx(row[found.token_id].item(), abs=1e-4)
        assert [each.token_id for each in found.top_logprobs] == row.topk(3).indices.tolist()
    assert model.generate("Hi", max_tokens=2).logprobs == ()


def test_n_answers_are_those_of_n_seeds(model):
    with model.stream("Count the cats", n=3, logprobs=True, **SAMPLED) as stream:
        deltas, answers = list(stream.deltas()), [stream.answer, *stream.answer.alternatives]
        assert "".join(stream) == answers[0].text
    assert len({tuple(each.token_ids) for each in answers}) == 3
    for index, answer in enumerate(answers):
        assert answer.token_ids == model.generate("Count the cats", **SAMPLED | {"seed": 7 + index}).token_ids
        own = [each for each in deltas if each.index == index]
        assert "".join(each.content for each in own) == answer.text == answer.content
        assert tuple(each for delta in own for each in delta.logprobs) == answer.logprobs
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [answer.finish_reason]


def test_the_three_fronts_agree(model, folder):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A cat"}]
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, **SAMPLED}
    first = model.generate(messages, continue_final_message=True, **options)
    texts = [each.text for each in (first, *first.alternatives)]
    assert first.prompt_tokens < model.generate(messages, max_tokens=1).prompt_tokens

    flags = [
        "-m",
        folder,
        "--prefill",
        "A cat",
        "-n",
        2,
        "--max-tokens",
        5,
        "--temperature",
        1.5,
        "--seed",
        7,
    ]
    printed = json.loads(cli("run", "Hi", *flags, "--top-logprobs", 2, "--json", check=True).stdout)
    assert [each["text"] for each in (printed, *printed["alternatives"])] == texts
    assert [bytes(each["bytes"]) for each in printed["logprobs"]] == [each.bytes for each in first.logprobs]
    assert cli("run", "Hi", *flags).stdout == "\n\n".join(texts) + "\n"
    assert_refused(cli("run", "Hi", *flags, "--logprobs"), "--json")

    with serving(model) as served:
        body = {"continue_final_message": True, "add_generation_prompt": False}
        choices = served.chat(messages=messages, extra_body=body, **options).choices
        for wrong in (body | {"add_generation_prompt": True}, {"add_generation_prompt": False}):
            with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
                served.chat(messages=messages, extra_body=wrong)
    assert [each.message.content for each in choices] == texts
    assert [each.logprob for each in choices[0].logprobs.content] == pytest.approx(
        [each.logprob for each in first.logprobs], abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"name": "f"}]}, r"tools\.0\.type is missing"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"n": 17}, "n is 17"),
        ({"thinking": False, "reasoning_effort": "low"}, "both on and off"),
        ({"preserve_thinking": True}, "no switch for keeping"),
        ({"continue_final_message": True, "schema": {"type": "string"}}, "cannot continue"),
        ({"logit_bias": {1: 1}}, "logit_bias is not a known name"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, cause, model):
    with pytest.raises(foveal.RequestError, match=cause):
        model.generate("Hi", **options)


def test_an_answer_that_the_first_release_pickled_still_loads(model):
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(cfoveal.engine.job\nAnswer\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n"
        b"(dp5\nVtext\np6\nVA cat.\np7\nsVtoken_ids\np8\n(lp9\nI5\naI2\nasVprompt_tokens\np10\nI9\n"
        b"sVfinish_reason\np11\nVstop\np12\nsVtimings\np13\ng0\n(cfoveal.engine.job\nTimings\np14\ng2\nNtp15\n"
        b"Rp16\n(dp17\nVload_s\np18\nF1.0\nsVfirst_token_s\np19\nF2.0\nsVdecode_tokens_per_s\np20\nF3.0\n"
        b"sbsVcached_tokens\np21\nI4\nsVboxes\np22\n(g0\n(cfoveal.prompt.boxes\nBox\np23\ng2\nNtp24\nRp25\n"
        b"(dp26\nVlabel\np27\nVcat\np28\nsVxyxy\np29\n(I1\nI2\nI3\nI4\ntp30\nsVmedium\np31\nI0\nsbtp32\n"
        b"sVparsed\np33\nNsb."
    )
    old = pickle.loads(stored)
    assert isinstance(old, foveal.Answer)
    assert (old.message["content"], old.timings.first_token_s, old.boxes[0].label) == ("A cat.", 2.0, "cat")
    new = model.generate("Hi", max_tokens=2, n=2, logprobs=True)
    assert pickle.loads(pickle.dumps(new)) == new


def test_a_part_has_its_own_detail_and_pixel_limits(model):
    def tokens(own, **options):
        parts = [{"type": "image", "image": noise(90, 90), **own}, {"type": "text", "text": "Hi"}]
        return model.generate([{"role": "user", "content": parts}], max_tokens=1, **options).prompt_tokens

    for option in ({"detail": "low"}, {"max_pixels": 32 * 32}):
        assert tokens(option) == tokens({}, **option) < tokens({})
    with pytest.raises(foveal.RequestError, match="cannot have 'start'"):
        tokens({"start": 3})


def test_a_stop_string_cannot_cut_a_forced_call(model):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    with pytest.raises(foveal.RequestError, match="forced tool call"):
        model.generate("Hi", tools=[tool], tool_choice="required", stop=[","])
