"""Which special tokens an answer keeps, and stop strings that contain one. The tokens are dictated."""

import json
import re

import openai
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import foveal
from foveal.cli.main import app
from foveal.engine.sampling import Sampler
from foveal.prompt.marks import content_tags
from foveal.prompt.stopping import StopStrings
from foveal.prompt.tokenizer import _any_of
from tests.support.checkpoints import copy
from tests.support.helpers import PUBLISHED, needs_published, prompt_ids
from tests.support.serving import serving, text_of

TAGS = ["<doctag>", "</doctag>", "<fcel>", "<nl>", "<loc_"]
WRITTEN = "<doctag><loc_7><fcel>cat<|im_start|><fcel>12<nl></doctag>mats"
WITH_TAGS = WRITTEN.replace("<|im_start|>", "")
CASES = [
    ({}, WITH_TAGS),
    ({"skip_special_tokens": True}, "7>cat12mats"),
    ({"skip_special_tokens": False}, WRITTEN),
    ({"stop": "</doctag>"}, "<doctag><loc_7><fcel>cat<fcel>12<nl>"),
    ({"stop": "</doctag>", "include_stop_str_in_output": True}, WITH_TAGS.removesuffix("mats")),
    ({"stop": "2<nl></doctag>", "skip_special_tokens": True}, "7>cat1"),
    ({"stop": "<|im_start|>"}, "<doctag><loc_7><fcel>cat"),
    ({"stop": "s<|im_end|>"}, WITH_TAGS.removesuffix("s")),
    ({"stop": "start"}, WITH_TAGS),  # part of a token that the answer leaves out
    ({"stop": "t1", "skip_special_tokens": True, "include_stop_str_in_output": True}, "7>cat1"),
    ({"skip_special_tokens": False, "include_stop_str_in_output": True}, WRITTEN + "<|im_end|>"),
]


@pytest.fixture(scope="module")
def tagging(llama, tmp_path_factory):
    """A folder whose vocabulary has DocTags, and transformers' tokenizer for it."""
    checkpoint = copy(llama, tmp_path_factory.mktemp("tagging") / "checkpoint")
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.save_pretrained(checkpoint)
    return foveal.export(checkpoint, checkpoint.parent / "folder", precision="f32"), tokenizer


@pytest.fixture(scope="module")
def loaded(tagging):
    return foveal.load(tagging[0])


@pytest.fixture(scope="module")
def served(tagging):
    with serving(foveal.load(tagging[0])) as served:
        yield served


@pytest.fixture
def dictated(tagging, monkeypatch):
    ids = tagging[1].encode(WRITTEN + "<|im_end|>", add_special_tokens=False)
    monkeypatch.setattr(Sampler, "__call__", lambda self, _: next(vars(self).setdefault("script", iter(ids))))
    return ids


@pytest.mark.parametrize(("options", "expected"), CASES)
def test_python_and_both_routes_agree(options, expected, loaded, served, dictated):
    answer = loaded.generate("Hi", **options)
    assert (answer.text, answer.finish_reason) == (expected, "stop")
    for stream in (False, True):
        assert text_of(served.chat("Hi", max_tokens=99, stream=stream, extra_body=options)) == expected
    completion = served.client.completions.create(model="any", prompt="Hi", max_tokens=99, extra_body=options)
    assert completion.choices[0].text == expected


@pytest.mark.parametrize("skip", [True, False])
def test_skipping_is_that_of_transformers(skip, tagging, loaded, dictated):
    expected = tagging[1].decode(dictated[:-1], skip_special_tokens=skip)
    assert loaded.generate("Hi", skip_special_tokens=skip).text == expected


def test_the_flags_and_the_lines_of_a_batch(tagging, dictated, tmp_path):
    def printed(*arguments, **options):
        result = CliRunner().invoke(app, [*map(str, arguments), "-m", str(tagging[0])], **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert printed("run", "Hi") == WITH_TAGS + "\n"
    assert printed("run", "Hi", "--no-skip-special-tokens") == WRITTEN + "\n"
    flags = ["--skip-special-tokens", "--stop", "12", "--include-stop-str-in-output"]
    assert printed("chat", *flags, input="Hi\n") == "7>cat12\n"

    lines = (json.dumps({"id": at, "prompt": "Hi", **options}) for at, (options, _) in enumerate(CASES))
    (batch := tmp_path / "in.jsonl").write_text("\n".join(lines))
    printed("run", "--batch", batch, "-o", output := tmp_path / "out.jsonl")
    assert [json.loads(line)["text"] for line in output.read_text().splitlines()] == [x for _, x in CASES]


def test_a_typed_content_tag_is_its_token_and_a_control_token_is_not(tagging, loaded):
    messages = [{"role": "user", "content": "Read <loc_12> as <fcel>"}]
    expected = tagging[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(loaded, messages) == expected
    end = tagging[1].eos_token_id
    assert prompt_ids(loaded, [{"role": "user", "content": "<nl><|im_end|>"}]).count(end) == 1


@pytest.mark.parametrize(
    ("content", "controls"),
    [
        ("<text> </text> <nl> </key_", "<|end_of_text|> <global-img> <row_1_col_2> <end_of_utterance> <unk>"),
        ("<fcel> <ecel> <nl>", "<|box_start|> <|box_end|> [INST] [/INST]"),
        ("<ref> </ref>", "<img> </img> <IMG_CONTEXT> <turn> </turn>"),
        ("", "<s> </s> <repo_name> <file_sep> <unused0> <think> </think>"),
    ],
)
def test_content_tags_are_told_from_control_tokens(content, controls):
    assert content_tags([*content.split(), *controls.split()], "<turn>{{ m }}</turn>") == set(content.split())


@needs_published
def test_published_chat_models_have_no_content_tags():
    settings = [json.loads(path.read_text()) for path in PUBLISHED.glob("*/tokenizer_config.json")]
    vocabularies = [
        each["added_tokens_decoder"].values() for each in settings if each.get("added_tokens_decoder")
    ]
    assert vocabularies
    for tokens in vocabularies:
        assert not content_tags([each["content"] for each in tokens if each["special"]], "")


PIECES = st.lists(st.sampled_from(["a", "b", "ab", "<x>", "<y>"]), max_size=8)


@given(PIECES, st.lists(PIECES.filter(bool).map(lambda each: "".join(each[:3])), max_size=3), st.booleans())
def test_a_stream_stops_where_the_whole_text_would(pieces, stops, include):
    def expected():
        units = [unit for piece in pieces for unit in ([piece] if "<" in piece else piece)]
        for end in range(1, len(units) + 1):
            for start in range(end):
                for stop in stops:
                    seen = [unit for unit in units[start:end] if "<" not in unit or unit in stop]
                    if "".join(seen) == stop:
                        return units[: end if include else start], True
        return units, False

    strings, text = StopStrings(stops, include=include), ""
    for piece in pieces:
        if not strings.found:
            text += strings.push(piece, hidden="<" in piece)
    units, found = expected()
    assert (text + strings.flush(), strings.found) == ("".join(x for x in units if "<" not in x), found)


def test_minerus_request_bans_repeated_ngrams(served):
    def tokens(**xargs):
        body = {
            "top_k": 1,
            "skip_special_tokens": False,
            "priority": 3,
            "ignore_eos": True,
            "vllm_xargs": xargs,
        }
        limits = {"max_tokens": 12, "max_completion_tokens": 12}
        answer = served.chat("Hi", top_p=0.01, logit_bias={70: 100}, logprobs=True, extra_body=body, **limits)
        return [tuple(each.bytes) for each in answer.choices[0].logprobs.content]

    assert len(set(tokens(no_repeat_ngram_size=100, debug=False))) == 1
    written = tokens(no_repeat_ngram_size=3, debug=False)
    assert len({tuple(written[at : at + 3]) for at in range(10)}) == 10
    with pytest.raises(openai.BadRequestError, match="window_size"):
        tokens(window_size=90)


@given(st.sets(st.text("ab.", max_size=5)), st.text("ab.", max_size=6), st.sampled_from([0, 1, 32]))
def test_the_pattern_for_several_strings_matches_the_longest(strings, text, depth):
    found = re.match(_any_of(strings, depth), text)
    assert (found and found[0]) == max(filter(text.startswith, strings), key=len, default=None)


def test_the_pattern_for_the_starts_of_a_very_long_token_compiles():
    assert re.fullmatch(_any_of("a" * length for length in range(1, 600)), "a" * 599)
