"""Qwen3.5, dense and mixture, against transformers: from the media file to the logits."""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers as hf

import foveal
from foveal.checkpoint.source import Checkpoint, locate
from foveal.checkpoint.text import read_tokenizer
from foveal.engine.lookup import Lookup
from foveal.families import qwen3_5
from foveal.families.qwen_tower.qwen_config import ThreeAxisSettings
from foveal.manifest import read_manifest, tuned
from foveal.runtime import devices, kernels
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.engine import forced_together
from tests.support.forced_answers import followed_by, relative_error
from tests.support.helpers import assert_same_model, cli
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen3_5_checkpoints import DENSE, MIXTURE, as_published, qwen3_5_checkpoint
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
WIDE, TALL = noise(200, 130), noise(70, 150, seed=1)
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
QUESTION = [user_turn("What is this?", [WIDE, TALL])]
FORCED = list(range(40, 64))
oracle_of = cache(Oracle)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: qwen3_5_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    return cache(lambda kind: as_published(saved(kind), tmp_path_factory.mktemp(kind) / kind))


def exact(checkpoint, **options):
    return foveal.load(checkpoint, precision="f32", **options)


@cache
def reference_logits(checkpoint):
    """transformers' logits before each of the forced tokens, from one pass over all of them."""
    oracle = oracle_of(checkpoint)
    inputs = followed_by(oracle.inputs(QUESTION), FORCED[:-1])
    with torch.no_grad():
        return oracle.model(**inputs).logits[0, -len(FORCED) :].numpy()


def error(model, checkpoint):
    """The length of each step's error over the length of the reference's logits, averaged."""
    theirs = reference_logits(checkpoint)
    ours = np.array(model._forced(QUESTION, [], {}, FORCED))
    return relative_error(ours, theirs)


@pytest.mark.parametrize("kind", [DENSE, MIXTURE])
def test_the_published_layout(kind, saved, published, film):
    """The conversations follow each other in one model, so each takes over memory that another has used."""
    model, first = exact(published(kind)), [user_turn("What happens?", videos=[film])]
    for messages in (
        QUESTION,
        [user_turn("What is 17 times 23?")],
        first,
        [*first, ANSWER, user_turn("And this?", [WIDE])],
        [user_turn("Count.", [noise(200, 200, seed) for seed in range(8)])],  # a chunk ends inside a picture
    ):
        assert_same_model(model, oracle_of(saved(kind)), messages, tokens=6)


@pytest.mark.parametrize("kind", [DENSE, MIXTURE])
def test_todays_layout_at_every_step_of_an_answer(kind, saved):
    ours = exact(saved(kind))._forced(QUESTION, [], {}, FORCED)
    np.testing.assert_allclose(ours, reference_logits(saved(kind)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_decoder_alone_with_prompts_of_any_length(kind, tmp_path):
    three_to_a_key = {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 3, "attention_bias": True}
    checkpoint = qwen3_5_checkpoint(tmp_path / kind, kind, three_to_a_key, tied=True)
    (checkpoint / "chat_template.jinja").unlink()
    model, oracle = exact(checkpoint), Oracle(checkpoint)
    for length in (1, 2, 70):
        prompt = ("zq" * length)[:length]
        ids, logits, tokens = oracle.continue_from(oracle.processor(prompt, return_tensors="pt"), 5)
        assert len(ids) == length
        np.testing.assert_allclose(model.logits(prompt), logits, rtol=0, atol=1e-3)
        assert model.generate(prompt, max_tokens=5, temperature=0).token_ids == tokens


@pytest.mark.parametrize("precision", ["f32", pytest.param("int8", marks=needs_kernels)])
def test_unequal_requests_in_a_batch_get_their_own_logits(precision, saved):
    requests = [
        {"prompt": "What is this? " * words, "media": media, "max_tokens": 9 - len(media)}
        for words, media in [(1, []), (60, [WIDE]), (7, [TALL, WIDE])]
    ]
    together = forced_together(foveal.load(saved(DENSE), precision=precision), requests)
    for request, logits in zip(requests, together, strict=True):
        (alone,) = forced_together(foveal.load(saved(DENSE), precision=precision), [request])
        np.testing.assert_allclose(logits, alone, rtol=0, atol=1e-3 if precision == "f32" else 0)


@pytest.mark.parametrize("precision", ["f32", pytest.param("int8", marks=needs_kernels)])
def test_a_rejected_guess_leaves_no_trace(precision, saved, monkeypatch):
    guesses, guess = [], Lookup.guess
    monkeypatch.setattr(Lookup, "guess", lambda *given: guesses.append(guess(*given)) or guesses[-1])
    oracle, messages = oracle_of(saved(DENSE)), [user_turn("a b c d e f g h " * 3)]
    prompt = oracle.inputs(messages)["input_ids"][0].tolist()
    # The answer quotes the prompt, which causes guesses, and then departs from it, which rejects some.
    answer = [*prompt[10:16], 50, *prompt[12:17], 51, 52]
    guessed, plain = (
        foveal.load(saved(DENSE), precision=precision, prompt_lookup=lookup)._forced(messages, [], {}, answer)
        for lookup in (True, False)
    )
    assert any(prompt[16] in each for each in guesses)
    np.testing.assert_allclose(guessed, plain, rtol=0, atol=1e-3 if precision == "f32" else 0)
    if precision == "f32":
        with torch.no_grad():
            theirs = oracle.model(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        np.testing.assert_allclose(guessed, theirs, rtol=0, atol=1e-3)


LIMITS = {"f32": 1e-4, "f16": 0.01, "int8": 0.1, "int4": 0.5}  # of the error, as quantisation explains it
FORMS = [("f16", "stock"), ("f16", "cuda"), *product(["int8", "int4"], ["kernels", "stock", "cuda"])]


@pytest.mark.parametrize(("precision", "form"), FORMS)
@pytest.mark.parametrize("kind", [DENSE, MIXTURE])
def test_every_precision_in_every_form(kind, precision, form, saved, monkeypatch, tmp_path):
    if form == "kernels" and not kernels.runnable():
        pytest.skip("this CPU runs no build of the kernels")
    if form == "stock":
        monkeypatch.setenv("FOVEAL_KERNELS", "off")
    if form == "cuda":
        monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
        model = foveal.load(foveal.export(saved(kind), tmp_path, target="cuda", precision=precision))
    else:
        model = foveal.load(saved(kind), precision=precision)
    assert [bool(stage.kernels) for stage in model._engine.graphs.stages] == [form == "kernels"]
    assert error(model, saved(kind)) < LIMITS[precision]


def operators(graph):
    return [node.op_type for node in ir.load(graph, format="protobuf").graph]


@needs_kernels
def test_stages_of_recurrent_layers_alone_give_the_same_bits(saved, tmp_path):
    folder = foveal.export(saved(DENSE), tmp_path, precision="int8", stages=2)
    for graph, mixers in {"decoder.onnx": (2, 0), "decoder.1.onnx": (1, 1)}.items():
        kinds = operators(tuned(folder / graph))
        assert (kinds.count("GatedDeltaNet"), kinds.count("PagedAttention")) == mixers
        assert not {"LinearAttention", "CausalConvWithState", "FusedMatMul", "MatMulNBits"} & set(kinds)
    models = foveal.load(folder), foveal.load(saved(DENSE), precision="int8")
    np.testing.assert_array_equal(*(each._forced(QUESTION, [], {}, FORCED) for each in models))


def test_stages_and_text_only_on_stock_operators(saved, tmp_path):
    staged = foveal.export(saved(DENSE), tmp_path / "staged", precision="f32", stages=4)
    assert error(foveal.load(staged), saved(DENSE)) < LIMITS["f32"]
    alone = foveal.export(saved(DENSE), tmp_path / "text", precision="f32", text_only=True)
    assert_same_model(foveal.load(alone), oracle_of(saved(DENSE)), [user_turn("Why?")], tokens=4)


def test_heads_that_the_kernel_cannot_take_leave_the_whole_graph_stock(tmp_path):
    checkpoint = qwen3_5_checkpoint(tmp_path / "narrow", text={"linear_value_head_dim": 24})
    folder = foveal.export(checkpoint, tmp_path / "folder", precision="int8")
    assert not tuned(folder / "decoder.onnx").exists()
    assert error(foveal.load(folder), checkpoint) < LIMITS["int8"]
    assert json.loads(cli("inspect", checkpoint, "--json").stdout)["kernels"] is None


def in_weights(suffix, change):
    """Takes a part out of the model by giving it weights with which it does nothing."""

    def remove(checkpoint, monkeypatch):
        edit_tensors(
            checkpoint, lambda tensors: [change(tensors[name]) for name in tensors if name.endswith(suffix)]
        )

    return remove


def in_settings(owner, name, change):
    def remove(checkpoint, monkeypatch):
        monkeypatch.setattr(owner, name, change(getattr(owner, name)))

    return remove


def in_decoder(change):
    return in_settings(qwen3_5.DenseSettings, "decoder", lambda whole: lambda self: change(whole(self)))


REMOVALS = {
    "the convolution's history": in_weights("conv1d.weight", lambda taps: taps[..., :-1].zero_()),
    "the decay": in_weights("A_log", lambda logs: logs.fill_(-30)),
    "the matrix's memory": in_weights("A_log", lambda logs: logs.fill_(10)),
    "the decay's input": in_weights("in_proj_a.weight", torch.Tensor.zero_),
    "the strength": in_weights("in_proj_b.weight", torch.Tensor.zero_),
    "the gated norm's gain": in_weights("linear_attn.norm.weight", lambda gain: gain.fill_(1)),
    "attention's gate": in_weights("q_proj.weight", lambda rows: rows.view(4, 2, 64, 64)[:, 1].zero_()),
    "the heads' gains": in_weights(("q_norm.weight", "k_norm.weight"), torch.Tensor.zero_),
    "the offset of the gains": in_decoder(lambda config: replace(config, gain_offset=0.0)),
    "partial rotary": in_settings(
        qwen3_5.DenseSettings, "rotary_channels", lambda _: property(lambda self: 64)
    ),
    "interleaved axes": in_settings(qwen3_5.DenseSettings, "axes", lambda _: ThreeAxisSettings.axes),
    "the shared expert": in_weights("shared_expert.down_proj.weight", torch.Tensor.zero_),
    "the shared expert's gate": in_weights("shared_expert_gate.weight", torch.Tensor.zero_),
}


@pytest.mark.parametrize(
    "precision", [pytest.param("f32", marks=pytest.mark.proof), pytest.param("int8", marks=needs_kernels)]
)
@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_fails_when_a_part_is_removed(name, precision, saved, tmp_path, monkeypatch):
    whole = saved(MIXTURE if "expert" in name else DENSE)
    REMOVALS[name](checkpoint := copy(whole, tmp_path / "checkpoint"), monkeypatch)
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", precision=precision))
    assert error(model, whole) > 1.5 * LIMITS[precision]


def test_lora_on_every_linear_layer(saved, tmp_path):
    oracle = train(saved(DENSE), tmp_path, target_modules="all-linear")
    assert_same_model(exact(tmp_path), oracle, QUESTION, tokens=3)
    assert error(exact(tmp_path), saved(DENSE)) > 0.1


def test_text_is_split_by_its_own_rule_whatever_the_files_say(published, tmp_path):
    folder = copy(published(DENSE), tmp_path / "resaved")
    stored = json.loads((folder / "tokenizer.json").read_text())
    older = json.loads(hf.Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"pre_tokenizer": older}))
    checkpoint, text = locate(folder), "नमस्ते दुनिया! สวัสดีครับ, it's 12\n\n"
    ours = read_tokenizer(checkpoint, qwen3_5.read(checkpoint).text.split_rule)
    theirs = hf.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    pieces = [
        each.pre_tokenizer.pre_tokenize_str(text) for each in (ours, theirs, read_tokenizer(checkpoint))
    ]
    assert pieces[0] == pieces[1] != pieces[2]


def test_the_manifest_declares_each_layer_and_both_stop_tokens(published, llama, tmp_path):
    manifest = read_manifest(foveal.export(published(DENSE), tmp_path / "hybrid", precision="f32"))
    assert (manifest.format, manifest.stop_token_ids) == (4, (0, 2))
    assert [each.rotary_channels for each in manifest.decoder.layer_specs] == [0, 0, 16, 0]
    assert manifest.decoder.recurrent_values == 3 * (4 * 16 * 48 + 3 * (2 * 32 + 4 * 48))
    plain = read_manifest(foveal.export(llama, tmp_path / "plain", precision="f32"))
    assert (plain.format, [each.mixer for each in plain.decoder.layer_specs]) == (1, ["attention"] * 2)


def test_fixed_shapes_are_refused_before_the_weights_are_fetched(saved, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "shards")
    with pytest.raises(foveal.ModelError, match=r"recurrent layers.*CPU or on CUDA"):
        foveal.export(saved(DENSE), tmp_path / "static", target="static")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "lists 2 layers, but there are 4"),
        ({"layer_types": ["linear_attention"] * 4}, "both linear_attention and full_attention"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_num_value_heads": 5}, "a multiple of linear_num_key_heads"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved is false"),
        ({"rope_parameters": {"partial_rotary_factor": 0.02}}, "positive even number"),
    ],
)
def test_settings_of_another_model_are_refused(change, message, saved, tmp_path):
    shutil.copy(saved(DENSE) / "config.json", tmp_path)
    edit_json(
        path := tmp_path / "config.json", text_config=json.loads(path.read_text())["text_config"] | change
    )
    with pytest.raises(foveal.ModelError, match=message):
        foveal.export(tmp_path, tmp_path / "folder")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(qwen3_5.DenseSettings, hf.Qwen3_5TextConfig), (qwen3_5.MixtureSettings, hf.Qwen3_5MoeTextConfig)],
)
def test_defaults_are_those_of_transformers(ours, theirs):
    settings, reference = ours.model_validate({}), theirs().to_dict()
    kinds, rope = reference.pop("layer_types"), reference.pop("rope_parameters")
    shared = {name: value for name, value in settings.model_dump().items() if name in reference}
    assert len(shared) > 15
    assert shared == {name: reference[name] for name in shared}
    assert settings.recurrent_layers == {at for at, kind in enumerate(kinds) if kind == "linear_attention"}
    assert settings.rope_parameters.rope_theta == rope["rope_theta"]
    assert settings.rotary_channels == rope["partial_rotary_factor"] * reference["head_dim"]


def test_inspect_counts_the_recurrent_state(saved, tmp_path):
    for name in ("config.json", "processor_config.json"):
        shutil.copy(saved(DENSE) / name, tmp_path)
    text = json.loads((path := tmp_path / "config.json").read_text())["text_config"]
    edit_json(path, text_config=text | {"linear_key_head_dim": 256, "linear_value_head_dim": 256})
    facts = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (facts["family"], facts["mixers"]) == ("qwen3_5", {"gated_delta_net": 3, "attention": 1})
    assert facts["memory"]["recurrent_state_mb"] == 3  # each of three layers has four matrices of 256 KiB
    assert facts["kernels"] == kernels.chosen()


def test_verify_passes(published):
    report = verify(published(MIXTURE), precision="f32")
    assert (report.first_difference, report.skipped, report.stages[-1].name) == (None, [], "greedy text")
    assert "transformers" in report.reference
