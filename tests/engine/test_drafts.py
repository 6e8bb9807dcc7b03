"""A draft takes fewer steps, and changes no answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal.frontend import generation
from tests.support.engine import count_work
from tests.support.helpers import assert_refused, cli
from tests.support.serving import serving

TEXT = "A cat sat on 2 mats.\nThe user, 안녕 🙂, says this picture is what the assistant wanted to be in."


@pytest.fixture(scope="module")
def guessing(llama):
    return foveal.load(llama, prompt_lookup=True, threads=1)


@pytest.fixture
def copying(guessing, monkeypatch):
    """The model writes TEXT."""
    tokens = [*guessing._prompts.tokenizer.encode(TEXT), *guessing._manifest.stop_token_ids]

    def sampler(*_):
        left = iter(tokens)
        return lambda logits: next(left)

    monkeypatch.setattr(generation, "Sampler", sampler)
    return guessing


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 30), st.text(max_size=4)), max_size=4),
    st.integers(0, 3),
)
def test_the_answer_is_the_same_with_any_draft(guessing, pieces, seed):
    options = {"max_tokens": 40, "temperature": seed % 2, "seed": seed}
    plain = guessing.generate("Hi", **options)
    draft = "".join(plain.text[start : start + length] + other for start, length, other in pieces)
    drafted = guessing.generate("Hi", draft=f"{draft}<|im_end|>", **options)
    assert (drafted.token_ids, drafted.text) == (plain.token_ids, plain.text)


@pytest.mark.parametrize(
    ("draft", "gain"),
    [
        (TEXT, 4),
        ("A long preface that the answer leaves out, and that is not short at all. " * 2 + TEXT, 3),
        (TEXT.replace("\n", " ").replace("is what", "is\r\n   what"), 3),
        (TEXT.replace("picture", "drawing of a dog"), 2.5),
    ],
)
def test_a_draft_that_is_nearly_right_saves_most_steps(copying, draft, gain, monkeypatch):
    for name in ("run", "encode"):  # so that they are restored
        monkeypatch.setattr(copying._engine.graphs, name, getattr(copying._engine.graphs, name))
    work = count_work(copying)
    answer = copying.generate("Hi", draft=draft)
    assert answer.text == TEXT
    assert (
        len(work["runs"])
        <= len(answer.token_ids) - answer.accepted_draft_tokens
        < len(answer.token_ids) / gain
    )


def test_a_full_batch_still_uses_its_drafts(copying):
    answers = [answer for _, answer in copying.batch([{"prompt": "Hi"}] * 8, draft=TEXT)]
    assert all(each.accepted_draft_tokens > 0.7 * len(each.token_ids) for each in answers)


def test_openais_prediction_is_a_draft(copying):
    parts = [{"type": "text", "text": TEXT[:30]}, {"type": "text", "text": TEXT[30:] + " More."}]
    with serving(copying) as served:
        for content in (TEXT + " More.", parts):
            answer = served.client.chat.completions.create(
                model="m",
                messages=[{"role": "user", "content": "Hi"}],
                prediction={"type": "content", "content": content},
            )
            details = answer.usage.completion_tokens_details
            assert answer.choices[0].message.content == TEXT
            assert details.accepted_prediction_tokens > 0.7 * answer.usage.completion_tokens
            assert details.rejected_prediction_tokens > 0


def test_a_draft_that_cannot_be_used_says_so(model):
    answer = model.generate("Hi", draft=TEXT, max_tokens=3)
    assert "--prompt-lookup" in answer.warnings[0]
    for draft, words in [("x" * 200_000, "limit"), ("\ud800", "unicode"), (7, "string")]:
        with pytest.raises(foveal.RequestError, match=words):
            model.generate("Hi", draft=draft)


def test_the_flag_names_a_file(llama, tmp_path):
    command = ["run", "Hi", "-m", llama, "--max-tokens", 20, "--prompt-lookup", "--draft", tmp_path / "draft"]
    assert_refused(cli(*command), "Cannot read")
    (tmp_path / "draft").write_text(plain := cli(*command[:-2], check=True).stdout, "utf-8-sig")
    assert cli(*command, check=True).stdout == plain
