"""GLM-OCR, LightOnOCR and Mistral3 against transformers: from the picture to the logits."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch

import foveal
from foveal.families import mistral3
from foveal.families.glm_ocr import config as glm_config
from foveal.families.glm_ocr import model as glm_model
from foveal.families.pixtral_tower import config as pixtral_config
from foveal.families.pixtral_tower import model as pixtral_model
from foveal.families.pixtral_tower.inputs import RowInputs
from foveal.families.rope_settings import RopeSettings
from foveal.layers import decoder, tower_block
from foveal.manifest import tuned
from foveal.runtime import devices, kernels
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_tensors, noise
from tests.support.dictation import dictate
from tests.support.document_checkpoints import (
    GLM,
    KINDS,
    LIGHTON,
    MINISTRAL,
    MISTRAL,
    as_published,
    document_checkpoint,
    published_oracle,
)
from tests.support.forced_answers import followed_by, relative_error
from tests.support.helpers import assert_same_model, built, cli
from tests.support.oracle import Oracle, user_turn
from tests.support.serving import image, serving, text_of
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
proof = pytest.mark.proof
# The first is shrunk. For LightOnOCR, both have an odd number of patches on each side.
WIDE, TALL = noise(260, 170), noise(66, 150, seed=1)
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
QUESTION = [user_turn("What is this?", [WIDE, TALL])]
FORCED = list(range(40, 56))
FAMILIES = [GLM, LIGHTON, MINISTRAL]
oracle_of = cache(Oracle)


def only_in_proofs(*kinds, but=()):
    return [pytest.param(each, marks=() if each in but else proof) for each in kinds]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: document_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    return cache(lambda kind: as_published(saved(kind), tmp_path_factory.mktemp(kind) / kind, kind))


def exact(checkpoint):
    return foveal.load(checkpoint, precision="f32")


@cache
def reference_logits(checkpoint):
    """transformers' logits before each of the forced tokens, from one pass over all of them."""
    oracle = oracle_of(checkpoint)
    inputs = followed_by(oracle.inputs(QUESTION), FORCED[:-1])
    with torch.no_grad():
        return oracle.model(**inputs).logits[0, -len(FORCED) :].numpy()


def forced(model):
    return np.array(model._forced(QUESTION, [], {}, FORCED))


def error(model, checkpoint):
    """The length of each step's error over the length of the reference's logits, averaged."""
    theirs = reference_logits(checkpoint)
    return relative_error(forced(model), theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_the_published_layout(kind, saved, published, caplog):
    model, oracle = exact(published(kind)), published_oracle(saved(kind), kind)
    assert not [each for each in caplog.records if each.name == "foveal"]
    for messages in (
        QUESTION,
        [user_turn("What is 17 times 23?")],
        [user_turn("What is it?", [noise(20, 45)]), ANSWER, user_turn("And this?", [TALL])],
        [user_turn("Count.", [noise(200, 200, seed) for seed in range(11)])],  # a chunk ends inside a picture
    ):
        assert_same_model(model, oracle, messages, tokens=3)


@pytest.mark.parametrize("kind", KINDS)
def test_todays_layout_at_every_step_of_an_answer(kind, saved):
    np.testing.assert_allclose(forced(exact(saved(kind))), reference_logits(saved(kind)), rtol=0, atol=1e-3)


@proof
@pytest.mark.parametrize(
    ("kind", "tower", "settings"),
    [
        (GLM, {"attention_bias": False, "hidden_act": "gelu"}, {}),
        (
            MISTRAL,
            {"hidden_act": "gelu"},
            {"multimodal_projector_bias": True, "projector_hidden_act": "silu"},
        ),
    ],
)
def test_settings_that_no_published_model_uses(kind, tower, settings, tmp_path):
    checkpoint = document_checkpoint(tmp_path, kind, tower, **settings)
    np.testing.assert_allclose(forced(exact(checkpoint)), reference_logits(checkpoint), rtol=0, atol=1e-3)


@proof
def test_mistrals_newer_tensor_names(saved, tmp_path):
    oracle_of(saved(MINISTRAL)).model.save_pretrained(
        checkpoint := copy(saved(MINISTRAL), tmp_path / "newer"), save_original_format=False
    )
    edit_tensors(checkpoint, lambda tensors: tensors["model.vision_tower.ln_pre.weight"])
    assert error(exact(checkpoint), saved(MINISTRAL)) < LIMITS["f32"]


LIMITS = {"f32": 1e-4, "f16": 0.01, "int8": 0.1, "int4": 0.6}  # of the error, as quantisation explains it
OTHER_FORMS = [("f16", "stock"), ("f16", "cuda"), ("int8", "stock"), ("int8", "cuda"), ("int4", "kernels")]


@pytest.mark.parametrize(
    ("precision", "form"), [("int8", "kernels"), *(pytest.param(*each, marks=proof) for each in OTHER_FORMS)]
)
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_precision_in_every_form(kind, precision, form, saved, monkeypatch, tmp_path):
    if form == "kernels" and not kernels.runnable():
        pytest.skip("this CPU runs no build of the kernels")
    if form == "stock":
        monkeypatch.setenv("FOVEAL_KERNELS", "off")
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    folder = foveal.export(
        saved(kind), tmp_path, target="cuda" if form == "cuda" else "cpu", precision=precision
    )
    model = foveal.load(folder)
    assert [bool(stage.kernels) for stage in model._engine.graphs.stages] == [form == "kernels"]
    assert error(model, saved(kind)) < LIMITS[precision]
    if form == "kernels":
        operators = Counter(
            node.op_type for node in ir.load(tuned(folder / "vision.onnx"), format="protobuf").graph
        )
        assert (operators["Attention"], operators["RowProduct"]) == (2, 8)
        assert not {"MultiHeadAttention", "RotaryEmbedding", "MatMulNBits"} & operators.keys()


@pytest.mark.parametrize("kind", only_in_proofs(*FAMILIES, but=[LIGHTON]))
def test_fixed_shapes(kind, saved, tmp_path):
    buckets = {"context_buckets": [256], "prefill_chunk": 32, "batch_sizes": [1], "vision_buckets": [144]}
    folder = foveal.export(saved(kind), tmp_path, target="static", precision="f32", **buckets)
    np.testing.assert_allclose(forced(foveal.load(folder)), reference_logits(saved(kind)), rtol=0, atol=1e-3)


def in_weights(suffix, value):
    """Takes a part out of the model by giving it weights with which it does nothing."""

    def remove(checkpoint, monkeypatch):
        def fill(tensors):
            assert [tensors[name].fill_(value) for name in tensors if name.endswith(suffix)]

        edit_tensors(checkpoint, fill)

    return remove


def in_code(owner, name, replacement):
    return lambda checkpoint, monkeypatch: monkeypatch.setattr(owner, name, replacement)


def in_result(owner, name, change):
    whole = getattr(owner, name)
    return in_code(owner, name, lambda *given: change(whole(*given)))


def without_norm(module, name, suffix=None):
    """The norm's tensors are still taken, so that the checkpoint compiles."""
    norm = getattr(module, name)

    def skipping(g, x, name, *sizes):
        normed = norm(g, x, name, *sizes)
        return x if suffix is None or name.endswith(suffix) else normed

    return in_code(module, name, skipping)


def with_the_rows_frequencies(rope):
    return replace(rope, frequencies=rope.frequencies[: len(rope.axes) // 2] * 2)


def as_stored(weight, width):
    return weight.as_matrix()


REMOVALS = {
    (GLM, "rotation of neighbours"): in_result(
        glm_config.DecoderSettings, "decoder", lambda config: replace(config, rotates_neighbours=False)
    ),
    (GLM, "three axes"): in_result(
        glm_config.DecoderSettings, "axes", lambda axes: (0,) * (len(axes) - 1) + (2,)
    ),
    (GLM, "the attention's output norm"): without_norm(decoder, "rms_norm", "post_self_attn_layernorm"),
    (GLM, "the MLP's output norm"): without_norm(decoder, "rms_norm", "post_mlp_layernorm"),
    (GLM, "the tower's head norms"): without_norm(tower_block, "head_norm"),
    (GLM, "the tower's last gain"): in_weights("post_layernorm.weight", 1),
    (GLM, "the order of the convolution's inputs"): in_code(glm_model, "patch_by_patch", as_stored),
    (GLM, "the merger's norm"): without_norm(glm_model, "layer_norm", "post_projection_norm"),
    (LIGHTON, "the decoder's head gains"): in_weights(("q_norm.weight", "k_norm.weight"), 1),
    (LIGHTON, "the norm before the blocks"): without_norm(pixtral_model, "rms_norm", "ln_pre"),
    (LIGHTON, "the projector's norm"): without_norm(pixtral_model, "rms_norm", ".norm"),
    (LIGHTON, "the column's own frequencies"): in_result(
        pixtral_config.TowerSettings, "rope", with_the_rows_frequencies
    ),
    (LIGHTON, "the order of the merger's inputs"): in_code(pixtral_model, "patch_by_patch", as_stored),
    (LIGHTON, "the blocks of patches"): in_result(
        RowInputs, "_token_patches", lambda blocks: np.sort(blocks, axis=None).reshape(blocks.shape)
    ),
    (MINISTRAL, "row breaks"): in_result(RowInputs, "fill", lambda text: text.replace("[IMG_BREAK]", "")),
    (MINISTRAL, "the queries' growth"): in_code(
        mistral3.MinistralSettings, "decoder", mistral3.MistralSettings.decoder
    ),
    (MINISTRAL, "YaRN's frequencies"): in_result(RopeSettings, "_slowed", np.zeros_like),
    (MINISTRAL, "YaRN's mscale"): in_code(
        RopeSettings, "_magnitude", lambda self: 1 + 0.1 * np.log(self.factor)
    ),
}


@pytest.mark.parametrize(
    "precision", [pytest.param("f32", marks=proof), pytest.param("int8", marks=needs_kernels)]
)
@pytest.mark.parametrize(("kind", "part"), REMOVALS)
def test_the_comparison_fails_when_a_part_is_removed(kind, part, precision, saved, tmp_path, monkeypatch):
    REMOVALS[kind, part](checkpoint := copy(saved(kind), tmp_path / "checkpoint"), monkeypatch)
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", precision=precision))
    assert error(model, saved(kind)) > 1.5 * LIMITS[precision]


@pytest.mark.parametrize("kind", only_in_proofs(*FAMILIES, but=[GLM]))
def test_lora_on_every_linear_layer_of_a_published_base(kind, saved, published, tmp_path):
    oracle = train(saved(kind), tmp_path, target_modules="all-linear")
    oracle.processor = published_oracle(saved(kind), kind).processor
    model = foveal.load(tmp_path, base=published(kind), precision="f32")
    assert_same_model(model, oracle, QUESTION, tokens=2)
    assert np.abs(forced(model) - forced(exact(published(kind)))).max() > 0.5


@pytest.mark.parametrize("layout", only_in_proofs("published", "saved", but=["published"]))
@pytest.mark.parametrize("kind", only_in_proofs(*KINDS, but=[GLM, LIGHTON]))
def test_verify_passes(kind, layout, request):
    report = verify(request.getfixturevalue(layout)(kind), precision="f32")
    assert (report.first_difference, report.skipped, report.stages[-1].name) == (None, [], "greedy text")
    assert {each.name: each.value for each in report.stages}["pixels"] < 1e-6
    assert "transformers" in report.reference


@pytest.mark.parametrize("kind", only_in_proofs(*FAMILIES, but=[MINISTRAL]))
def test_the_commands_and_the_server_agree(kind, published, tmp_path):
    facts = json.loads(cli("inspect", published(kind), "--json").stdout)
    assert facts["family"] == (kind if kind != MINISTRAL else "mistral3")
    TALL.save(path := tmp_path / "page.png")
    flags = ("-m", published(kind), "--precision", "f32", "--max-tokens", 8, "--temperature", 0, "--json")
    answer = json.loads(cli("run", "What?", path, *flags, check=True).stdout)
    with serving(exact(published(kind))) as server:
        assert text_of(server.chat(image(TALL), "What?")) == answer["text"] != ""
        if kind == MINISTRAL:  # Foveal does not read its own syntax, so it describes the tools in the prompt
            nothing = {"type": "object", "properties": {}, "additionalProperties": False}
            clock = {"type": "function", "function": {"name": "clock", "parameters": nothing}}
            (call,) = (
                server.chat("What?", tools=[clock], tool_choice="required").choices[0].message.tool_calls
            )
            assert (call.function.name, call.function.arguments) == ("clock", "{}")


@pytest.mark.parametrize("kind", FAMILIES)
def test_video_is_refused_and_typed_markers_stay_text(kind, saved, film):
    model, typed = exact(saved(kind)), "[IMG][IMG_BREAK][IMG_END]<|image|><|begin_of_image|><|image_pad|>"
    with pytest.raises(foveal.RequestError, match="takes images, and no video"):
        model.generate("What happens?", [film])
    plain, ours = (built(model, [user_turn(text, [TALL])]) for text in ("PLAIN", typed))
    decode = model._prompts.tokenizer.decode
    assert decode(ours.token_ids) == decode(plain.token_ids).replace("PLAIN", typed)
    assert ours.spans[0].rows.tolist() == plain.spans[0].rows.tolist()


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_encoded_picture_gives_the_same_logits(kind, saved):
    model = exact(saved(kind))
    np.testing.assert_allclose(
        model.logits("What?", [model.encode(TALL)]),
        exact(saved(kind)).logits("What?", [TALL]),
        rtol=0,
        atol=1e-5,
    )


def test_an_empty_prompt_shows_lightonocr_the_page_alone(saved):
    alone = [{"role": "user", "content": [{"type": "image", "image": TALL}]}]
    _, theirs, _ = oracle_of(saved(LIGHTON)).answer(alone, 1)
    np.testing.assert_allclose(exact(saved(LIGHTON)).logits("", [TALL]), theirs, rtol=0, atol=1e-3)


def test_mistrals_reasoning_keeps_its_tags(saved, monkeypatch):
    text = "[THINK]A mat?[/THINK]A cat."
    dictate(monkeypatch, oracle_of(saved(MINISTRAL)).processor.tokenizer, text)
    assert exact(saved(MINISTRAL)).generate("What?").text == text
