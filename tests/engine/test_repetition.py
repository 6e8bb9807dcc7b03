"""A loop ends an answer, and a table of equal cells does not."""

import re
from itertools import pairwise

import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.engine.repetition import RepetitionDetector, RepetitionRule
from tests.support.dictation import dictate
from tests.support.helpers import cli
from tests.support.serving import serving

PARAGRAPH = "<text><loc_1><loc_2><loc_3><loc_4>" + " ".join(
    f"word{each}" for each in "abcdefghijklmnopqrstuvwxyz"
)


def stopped_at(text, rule=None):
    """The share of the text that is written. Each tag, word and sign is a token."""
    pieces = re.findall(r"<\w+>|\w+|.", text, re.DOTALL)
    detector = RepetitionDetector(lambda tokens: "".join(pieces[each] for each in tokens), rule)
    ends = (at for at, piece in enumerate(pieces, 1) if detector(pieces.index(piece), piece))
    return next(ends, len(pieces)) / len(pieces)


@pytest.mark.parametrize(
    ("pattern", "most"),
    [
        (f"{PARAGRAPH}</text>\n", 5),
        ("and so it goes on and on, for ever and ever. ", 5),
        ("Smith & Sons is a firm that has always sold pears, and plums too.\n", 5),
        ("\t\tcall(the_function_again_and_again)\n", 10),
        ("the ", 32),
        ("<ecel>", 65),
        ("<fcel>0<fcel>0<nl>", 129),
        ("_____ ", 129),
    ],
)
def test_a_loop_is_stopped(pattern, most):
    assert stopped_at(pattern * 300) * 300 <= most


@pytest.mark.parametrize(
    "text",
    [
        "<otsl>" + ("<fcel>0.00" * 40 + "<nl>") * 60,
        "<otsl>" + ("<fcel>Yes" * 3 + "<ecel><nl>") * 100,
        "| n/a | n/a | n/a |\n" * 100,
        "<tr>\n<td>none</td>\n<td>none</td>\n</tr>\n" * 100,
        "N/A,N/A,N/A,N/A\n" * 100,
        "null, " * 60,
        "a & a & a \\\\\n" * 50,
        "Chapter one " + ". " * 90 + "7",
        "".join(f"{PARAGRAPH} {number}</text>\n" for number in range(20)),
    ],
    ids=lambda text: text[:16],
)
def test_equal_cells_and_leaders_are_no_loop(text):
    assert stopped_at(text) == 1


@given(st.lists(st.integers(0, 1), max_size=30), st.integers(1, 4), st.integers(0, 3), st.integers(2, 4))
def test_vllms_rule_stops_at_the_first_pattern_that_comes_so_often(tokens, least, more, count):
    rule = RepetitionRule(min_pattern_size=least, max_pattern_size=least + more, min_count=count)
    detector = RepetitionDetector(str, rule)
    for end, token in enumerate(tokens, 1):
        seen, sizes = tokens[:end], range(least, least + more + 1)
        expected = any(
            end >= size * count and seen[-size * count :] == seen[-size:] * count for size in sizes
        )
        assert detector(token, "") == expected


def test_every_front_offers_it(llama, monkeypatch):
    dictate(monkeypatch, hf.AutoTokenizer.from_pretrained(llama), "the cat says this to the user, " * 40)
    model = foveal.load(llama)
    assert model.generate("Hi").finish_reason == "stop"
    answer = model.generate("Hi", repetition_detection=True)
    assert answer.finish_reason == "repetition" and answer.text.count("cat") < 9
    assert "repeated itself" in cli("run", "Hi", "-m", llama, "--repetition-detection", check=True).stderr
    with serving(model) as served:
        rule = {"repetition_detection": {"max_pattern_size": 40, "min_pattern_size": 2, "min_count": 2}}
        messages = [{"role": "user", "content": "Hi"}]
        (choice,) = served.client.chat.completions.create(
            model="m", messages=messages, extra_body=rule
        ).choices
    assert choice.finish_reason == "repetition" and choice.message.content.count("cat") == 2


def test_every_request_can_ban_repeated_ngrams(model):
    def pairs(**options):
        tokens = model.generate("Hi", max_tokens=150, temperature=0, stop=[], **options).token_ids
        return len(tokens) - 1 - len(set(pairwise(tokens)))

    assert pairs() > 0 == pairs(no_repeat_ngram_size=2)


@pytest.mark.parametrize(
    ("rule", "words"),
    [({"max_pattern": 3}, "repetition_detection.max_pattern is"), ({"min_count": 4}, "needs a max_")],
)
def test_a_wrong_rule_is_refused(model, rule, words):
    with pytest.raises(foveal.RequestError, match=words):
        model.generate("Hi", repetition_detection=rule)
