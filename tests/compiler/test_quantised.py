"""Whole quantised models: their logits, the codes that they keep, and what users are told."""

import json
import subprocess
import sys
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

import foveal
from foveal.checkpoint.source import locate
from foveal.manifest import read_manifest, tuned
from foveal.runtime import kernels
from foveal.runtime.devices import BACKENDS
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.document_checkpoints import KINDS as DOCUMENT_KINDS
from tests.support.document_checkpoints import document_checkpoint
from tests.support.engine import forced_together
from tests.support.gemma_checkpoints import KINDS as GEMMAS
from tests.support.gemma_checkpoints import GemmaOracle, gemma_checkpoint
from tests.support.gemma_decoders import DECODERS, gemma_decoder
from tests.support.helpers import PUBLISHED, ROOT, assert_refused, assert_same_model, cli, needs_published
from tests.support.oracle import Oracle, user_turn
from tests.support.quantised_checkpoints import (
    BY_LIBRARY,
    EXACT,
    FORMATS,
    IN_DECODER,
    awq,
    quantise,
    read_weights,
    write_weights,
)
from tests.support.qwen3_5_checkpoints import DENSE, MIXTURE, as_published, qwen3_5_checkpoint
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.remote_checkpoints import QWEN_VL, WRITERS
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

proof = pytest.mark.proof
HELLO = [{"role": "user", "content": "Hello there, what is in this picture?"}]
STACKED_GPTQ = ("qwen3_vl_moe", "gptq")  # transformers saves its experts stacked, which GPTQ cannot hold
LLAMA_WEIGHTS = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 96)  # in the layers' matrices


def cases(every, *quick):
    def case(each):
        values = each if isinstance(each, tuple) else (each,)
        return pytest.param(*values, marks=() if each in quick else proof)

    return list(map(case, every))


@pytest.fixture(scope="module")
def quantised(llama, vlm, qwen, tmp_path_factory):
    """Gives a family's checkpoint in a format, and its widened copy."""

    @cache
    def plain(kind):
        if kind in (DENSE, MIXTURE):
            return qwen3_5_checkpoint(
                tmp_path_factory.mktemp(kind), kind, {"shared_expert_intermediate_size": 64}
            )
        if kind in DOCUMENT_KINDS:
            return document_checkpoint(tmp_path_factory.mktemp(kind), kind)
        if kind in DECODERS:
            return gemma_decoder(tmp_path_factory.mktemp(kind), kind)
        return {"llama": llama, "idefics3": vlm}.get(kind) or qwen(kind)

    @cache
    def pair(name, kind="llama", chosen=IN_DECODER):
        return quantise(plain(kind), tmp_path_factory.mktemp("pair"), (FORMATS | BY_LIBRARY)[name], chosen)

    return pair


def logits(model, **options):
    """At several steps, of two requests that run together."""
    with foveal.load(model, **options) as loaded:
        asked = [{"prompt": text, "media": [], "max_tokens": 6} for text in (HELLO[0]["content"], "Why?")]
        return np.array(forced_together(loaded, asked))


def error(ours, exact):
    """The median over steps, as rounding can send a token to another expert."""
    return np.median(np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(exact, axis=-1))


def assert_as_good_as_int8(ours, plain, **options):
    """8-bit activations move these narrow models' logits by a few percent, and 4-bit rounding far more.

    `plain` is the same model in floats. In int8 it has 16-bit activations, but its weights are rounded.
    """
    exact = logits(plain, precision="f32", **options)
    assert error(ours, exact) < 2 * error(logits(plain, precision="int8", **options), exact)


def inspected(model, *flags):
    return json.loads(cli("inspect", model, "--json", *flags, check=True).stdout)


@pytest.mark.parametrize(
    "name", cases(FORMATS | BY_LIBRARY, "awq", "gptq, desc_act", "floats and nvfp4", "fp8", "modelopt mixed")
)
def test_f32_gives_the_logits_of_the_widened_checkpoint(name, quantised):
    checkpoint, widened = quantised(name)
    with foveal.load(checkpoint, precision="f32") as model:
        assert_same_model(model, Oracle(widened), HELLO, tokens=4)


@pytest.mark.parametrize(
    ("kind", "name"),
    cases(
        [
            (kind, name)
            for kind in ("idefics3", *FAMILIES, DENSE, MIXTURE, *DOCUMENT_KINDS)
            for name in ("gptq", "fp8")
            if (kind, name) != STACKED_GPTQ
        ],
        ("qwen2_vl", "gptq"),
    ),
)
def test_each_family_from_the_picture_to_the_logits(kind, name, quantised):
    """Some of the vision encoder is quantised too."""
    checkpoint, widened = quantised(name, kind, rf"{IN_DECODER}|.*vis.*attn\.(qkv|q_proj)\.weight")
    with foveal.load(checkpoint, precision="f32") as model:
        assert_same_model(model, Oracle(widened), [user_turn("Why?", [noise(90, 70)])], tokens=3)


@pytest.mark.parametrize("kind", cases(DECODERS))
def test_gemma_decoders(kind, quantised):
    checkpoint, widened = quantised("packed, zero points", kind)
    with foveal.load(checkpoint, precision="f32") as model:
        assert_same_model(model, Oracle(widened), HELLO, tokens=4)
    assert inspected(checkpoint)["quantisation"]["rounded_again"] == 0
    assert_as_good_as_int8(logits(checkpoint), widened)


@pytest.mark.parametrize("kind", cases(GEMMAS))
def test_gemma_with_a_picture(kind, tmp_path):
    checkpoint, widened = quantise(
        gemma_checkpoint(tmp_path / kind, kind),
        tmp_path,
        FORMATS["modelopt nvfp4"],
        f"(?!.*experts){IN_DECODER}",
    )
    messages = [user_turn("Why?", [noise(90, 70)])]
    with foveal.load(checkpoint, precision="f32") as model:
        assert_same_model(model, GemmaOracle(widened), messages, tokens=3)


@pytest.mark.parametrize("kind", cases(WRITERS))
def test_families_that_transformers_lacks(kind, quantised):
    checkpoint, widened = quantised("packed, by row", kind)
    np.testing.assert_allclose(
        logits(checkpoint, precision="f32"), logits(widened, precision="f32"), atol=1e-4
    )


@pytest.mark.parametrize("name", cases(["packed, zero points", "nvfp4", "floats"], "packed, zero points"))
def test_experts_that_compressed_tensors_has_stacked(name, quantised, tmp_path):
    checkpoint, widened = quantised(name, MIXTURE)
    packer = MoEExpertPacker.from_pretrained(str(checkpoint))
    stacked = write_weights(copy(checkpoint, tmp_path / "stacked"), packer.process(read_weights(checkpoint)))
    assert any(".experts.gate_up_proj." in each for each in read_weights(stacked))
    np.testing.assert_allclose(logits(stacked, precision="f32"), logits(widened, precision="f32"), atol=1e-4)
    assert inspected(stacked)["quantisation"] == inspected(checkpoint)["quantisation"]
    assert_as_good_as_int8(logits(stacked), widened)


@pytest.mark.parametrize("kind", cases(["qwen3_vl_moe", MIXTURE], "qwen3_vl_moe"))
def test_fp8_experts_stacked_as_published(kind, qwen, tmp_path):
    """Qwen3-VL's are also transposed."""
    if kind == MIXTURE:
        plain = as_published(qwen3_5_checkpoint(tmp_path / "saved", kind), tmp_path / "plain")
    else:
        plain = qwen(kind, first_release=True)
    checkpoint, widened = quantise(plain, tmp_path, FORMATS["fp8"])
    assert any(each.endswith("experts.gate_up_proj_scale_inv") for each in read_weights(checkpoint))
    np.testing.assert_allclose(
        logits(checkpoint, precision="f32"), logits(widened, precision="f32"), atol=1e-4
    )


def stored_matrices(folder):
    """The weights of each product in the decoder, widened as ONNX Runtime's schema says."""
    matrices = {}
    for node in ir.load(folder / "decoder.onnx").graph:
        if node.op_type == "MatMulNBits" and node.attributes["bits"].value == 4:
            codes, scales, zeros = (each and each.const_value.numpy() for each in [*node.inputs, None][1:4])
            levels, points = (
                np.stack([each & 15, each >> 4], -1).reshape(*each.shape[:-1], -1).astype(np.float32)
                for each in (codes, np.full(scales.shape, 0x88) if zeros is None else zeros)
            )
            values = (levels - points[:, : scales.shape[1], None]) * scales[..., None]
            matrices[node.inputs[1].name] = values.reshape(len(codes), -1)
    return matrices


@pytest.mark.parametrize(
    ("name", "precision"),
    cases([(name, each) for name in EXACT for each in (None, "int4")], ("awq", None), ("packed", "int4")),
)
def test_four_bit_weights_are_stored_exactly(name, precision, quantised, tmp_path, caplog):
    checkpoint, widened = quantised(name, chosen=f"{IN_DECODER}|lm_head")
    caplog.set_level("INFO", "foveal")
    folder = foveal.export(checkpoint, tmp_path / "folder", precision=precision)
    expected, matrices = read_weights(widened), stored_matrices(folder)
    assert sum(each.size for each in matrices.values()) == LLAMA_WEIGHTS + 384 * 64
    for names, matrix in matrices.items():
        assert np.array_equal(matrix, torch.cat([expected[each] for each in names.split("+")]))
    assert f"{LLAMA_WEIGHTS + 384 * 64:,} weights keep their own codes exactly" in caplog.text
    assert "rounded again" not in caplog.text
    assert read_manifest(folder).format == 5
    assert "MatMulNBits" not in {
        node.op_type for node in ir.load(tuned(folder / "decoder.onnx"), format="protobuf").graph
    }
    assert_as_good_as_int8(logits(folder), widened)


@pytest.mark.parametrize("kind", cases(["qwen2_5_vl", DENSE, MIXTURE, QWEN_VL], MIXTURE))
@pytest.mark.parametrize("name", cases(["packed, zero points", "packed"], "packed, zero points"))
def test_every_kind_of_layer_keeps_its_codes(kind, name, quantised, tmp_path, monkeypatch):
    checkpoint, widened = quantised(name, kind)
    folder = foveal.export(checkpoint, tmp_path / "folder")
    facts = read_manifest(folder).quantisation
    assert facts["kept"] and not facts["rounded_again"]
    assert_as_good_as_int8(logits(folder), widened)
    monkeypatch.setenv("FOVEAL_KERNELS", "off")
    assert_as_good_as_int8(logits(folder), widened)


def test_a_request_gives_the_same_bits_alone_and_in_a_batch(quantised):
    if not kernels.chosen():
        pytest.skip("only the kernels promise this")
    checkpoint, _ = quantised("awq")
    assert np.array_equal(logits(checkpoint, max_batch=1), logits(checkpoint))


@pytest.mark.parametrize(
    ("name", "precision", "level", "words"),
    [
        ("nvfp4", None, "WARNING", "to 8 bits: Foveal multiplies integers"),
        ("gptq, desc_act", "int4", "WARNING", "to 4 or 8 bits: desc_act"),
        ("fp8", None, "INFO", "to 8 bits: Foveal multiplies integers"),
    ],
)
def test_rounding_again_is_said(name, precision, level, words, quantised, tmp_path, caplog):
    checkpoint, widened = quantised(name)
    caplog.set_level("INFO", "foveal")
    folder = foveal.export(checkpoint, tmp_path / "folder", precision=precision)
    (record,) = [each for each in caplog.records if "rounded again" in each.message]
    assert record.levelname == level
    for text in (record.message, cli("inspect", folder).stdout):
        assert f"{LLAMA_WEIGHTS:,} weights are rounded again, {words}" in text
    assert read_manifest(folder).format == 1
    if precision is None:
        assert_as_good_as_int8(logits(folder), widened)


@pytest.mark.parametrize(
    ("name", "kind"),
    cases(
        [
            ("awq", "llama"),
            ("modelopt mixed", "llama"),
            ("gptq, symmetric", "qwen2_vl"),
            ("awq", MIXTURE),
        ],
        ("awq", "llama"),
        ("modelopt mixed", "llama"),
    ),
)
def test_inspect_gives_the_figures_of_the_export(name, kind, quantised, tmp_path):
    checkpoint, _ = quantised(name, kind)
    manifest = read_manifest(foveal.export(checkpoint, tmp_path / "folder"))
    size = sum(each for file, each in manifest.files.items() if file.endswith(".data"))
    facts = inspected(checkpoint)
    assert facts["quantisation"] == manifest.quantisation == inspected(tmp_path / "folder")["quantisation"]
    assert (facts["bytes"], facts["parameters"]) == (size, manifest.parameters)
    assert facts["precision"] == manifest.precision == "int8"

    bare = copy(checkpoint, tmp_path / "bare")
    (bare / "model-1.safetensors").unlink()
    guess = inspected(bare)
    assert guess["quantisation"]["estimated"] and guess["bytes"] == size
    for key in ("kept", "rounded_again"):
        assert guess["quantisation"][key] == manifest.quantisation[key]


def test_inspect_refuses_the_tensors_that_run_refuses(quantised, tmp_path):
    checkpoint = copy(quantised("awq")[0], tmp_path / "checkpoint")
    tensors = read_weights(checkpoint)
    del tensors["model.layers.1.mlp.up_proj.qzeros"]
    write_weights(checkpoint, tensors)
    for command in (["run", "Hi", "-m"], ["inspect"]):
        assert_refused(cli(*command, checkpoint), "up_proj.qzeros is missing")
        assert_refused(cli(*command, checkpoint, "--calibrate"), "no rounding to calibrate")


@needs_published
def test_inspect_on_published_settings(tmp_path):
    awq = inspected(PUBLISHED / "Qwen2-VL-2B-Instruct-AWQ")["quantisation"]
    assert (awq["format"], awq["kept"], awq["rounded_again"]) == ("AWQ int4", 1_310_195_712, 0)

    nvfp4 = tmp_path / "nvfp4"
    nvfp4.mkdir()
    for name, source in (("config.json", "Qwen3.6-27B-NVFP4"), ("preprocessor_config.json", "Qwen3.5-0.8B")):
        (nvfp4 / name).write_bytes((PUBLISHED / source / name).read_bytes())
    facts = inspected(nvfp4)["quantisation"]
    mlps, head = 64 * 3 * 5120 * 17408, 248320 * 5120
    mixers = 48 * 5120 * (10240 + 2 * 6144) + 16 * 5120 * (12288 + 2 * 1024 + 6144)
    assert (facts["format"], facts["rounded_again"]) == ("ModelOpt FP8 and NVFP4", mlps + mixers + head)


@pytest.fixture(scope="module")
def adapted(quantised, tmp_path_factory):
    """An adapter for the attention's input that names an AWQ base, and the oracle that holds it."""
    (base, widened), folder = quantised("awq"), tmp_path_factory.mktemp("adapter")
    oracle = train(widened, folder, target_modules=["q_proj", "v_proj"])
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder, oracle


def test_an_adapter_on_a_quantised_base(adapted, quantised, tmp_path, caplog):
    adapter, oracle = adapted
    with foveal.load(adapter, precision="f32") as model:
        assert_same_model(model, oracle, HELLO, tokens=4)
    folder = foveal.export(adapter, tmp_path / "folder")
    merged = 2 * 64 * 128  # k_proj shares their product
    assert f"{merged:,} weights are rounded again, to 8 bits: the adapter is merged" in caplog.text
    facts = read_manifest(folder).quantisation
    assert facts == inspected(adapter)["quantisation"] and facts["kept"] == LLAMA_WEIGHTS - merged
    assert_as_good_as_int8(logits(folder), adapter, base=quantised("awq")[1])


@proof
def test_calibration_rounds_only_what_the_adapter_changed(adapted, quantised, tmp_path):
    plain, calibrated = (
        foveal.export(adapted[0], tmp_path / str(each), calibrate=each) for each in (False, True)
    )
    assert read_manifest(calibrated).quantisation == read_manifest(plain).quantisation
    assert_as_good_as_int8(logits(calibrated), adapted[0], base=quantised("awq")[1])


def test_verify_compares_with_transformers(quantised, adapted):
    for model, precision in (
        (quantised("modelopt mixed")[0], "f32"),
        (adapted[0], "f32"),
        (adapted[0], None),
    ):
        report = verify(model, precision=precision)
        assert report.reference.startswith("transformers") and "as Foveal widens them" in report.reference
        assert report.first_difference is None and report.stages[-1].name == "greedy text"
    other = verify(quantised("awq")[0], reference=quantised("gptq")[0], precision="f32")
    assert other.first_difference == "logits"


@proof
def test_verify_with_pictures_and_for_a_retriever(quantised, retriever, tmp_path):
    searching, _ = quantise(retriever(), tmp_path, FORMATS["awq"], f"{IN_DECODER}|custom_text_proj.weight")
    for model, last in ((quantised("awq", "qwen2_5_vl")[0], "greedy text"), (searching, "vectors")):
        report = verify(model, precision="f32")
        assert report.first_difference is None and report.stages[-1].name == last


@pytest.mark.parametrize(
    ("name", "kind"), cases([("awq", "llama"), ("awq", MIXTURE), ("packed", MIXTURE)], ("awq", "llama"))
)
def test_on_cuda_the_default_keeps_the_codes(name, kind, quantised, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", StandIn)
    checkpoint, widened = quantised(name, kind)
    manifest = read_manifest(foveal.export(checkpoint, tmp_path / "folder", target="cuda"))
    assert manifest.precision == "int8"
    assert bool(manifest.quantisation["rounded_again"]) == ((name, kind) == ("awq", MIXTURE))
    assert_as_good_as_int8(logits(checkpoint, device="cuda"), widened)


@pytest.mark.parametrize("device", cases(["cpu", "openvino", "qnn"], "cpu"))
@pytest.mark.parametrize("name", cases(["awq", "packed"], "awq"))
def test_with_fixed_shapes(device, name, quantised, tmp_path):
    checkpoint, widened = quantised(name)
    shapes = {"context_buckets": 256, "batch_sizes": 2, "prefill_chunk": 64}
    folder = foveal.export(checkpoint, tmp_path / "folder", target="static", precision="int8", **shapes)
    assert_as_good_as_int8(logits(folder, device=device), widened)


@proof
def test_for_onnxruntime_genai(quantised, tmp_path, monkeypatch):
    checkpoint, widened = quantised("awq")
    folder = foveal.export(checkpoint, tmp_path / "folder", target="genai")
    ids, _, _ = Oracle(widened).answer(HELLO, 1)
    request = json.dumps([{"folder": str(folder), "tokens": 1, "ids": ids}])
    command = [sys.executable, ROOT / "tests" / "support" / "stock_genai.py"]
    (reply,) = json.loads(subprocess.run(command, input=request, capture_output=True, text=True).stdout)
    monkeypatch.setenv("FOVEAL_KERNELS", "off")  # so both run ONNX Runtime's own operators
    np.testing.assert_allclose(reply["logits"][0], foveal.load(checkpoint).logits(HELLO), atol=1e-3)


@proof
def test_on_trained_weights_keeping_the_codes_beats_rounding_them_again(tmp_path):
    """With -s, it prints the figures in docs/quantised.md."""
    (weights,) = locate("HuggingFaceTB/SmolLM2-135M-Instruct").shards()
    checkpoint, widened = quantise(weights.parent, tmp_path, awq(64))
    questions = [
        "Explain why the sky is blue.",
        "Write a Python function that reverses a string.",
        "List three facts about Paris.",
        "What is 12 times 14? Show the steps.",
    ]
    with foveal.load(widened, precision="f32") as model:
        answers = {each: model.generate(each, max_tokens=48, temperature=0).token_ids for each in questions}

    def log_probabilities(source, precision):
        with foveal.load(source, precision=precision) as model:
            steps = [model._forced(question, [], {}, answer) for question, answer in answers.items()]
        return torch.from_numpy(np.concatenate(steps)).double().log_softmax(-1)

    exact, divergences = log_probabilities(widened, "f32"), []
    assert torch.equal(log_probabilities(checkpoint, "f32"), exact)
    for source, precision in ((checkpoint, "int8"), (widened, "int8"), (widened, "int4")):
        ours = log_probabilities(source, precision)
        divergences.append((exact.exp() * (exact - ours)).sum(-1).mean())
        same = (ours.argmax(-1) == exact.argmax(-1)).double().mean()
        print(f"{source.name} in {precision}: KL {divergences[-1]:.4f}, same top token {same:.1%}")
    assert divergences[0] < divergences[2] / 10
