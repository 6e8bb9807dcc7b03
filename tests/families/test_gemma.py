"""Gemma 3 and Gemma 4 with pictures and video, against transformers: from the media file to the logits."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import product

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

import foveal
from foveal.checkpoint.source import Checkpoint, locate
from foveal.families.gemma3 import config as third
from foveal.families.gemma4 import config as fourth
from foveal.families.gemma4 import model as fourth_model
from foveal.families.gemma4.inputs import BudgetInputs
from foveal.families.registry import family_of
from foveal.layers.tower_block import BlockLayout
from foveal.manifest import tuned
from foveal.media.pictures import Picture
from foveal.prompt.inputs import Framing
from foveal.runtime import devices, kernels
from tests.support import serving
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.engine import count_work, forced_together
from tests.support.films import scene, write_film
from tests.support.forced_answers import followed_by, relative_error
from tests.support.gemma_checkpoints import (
    KINDS,
    MIXTURE,
    SMALL,
    THIRD,
    UNIFIED,
    WINDOW,
    GemmaOracle,
    as_published,
    gemma_checkpoint,
)
from tests.support.helpers import PUBLISHED, assert_same_model, built, cli, needs_published
from tests.support.oracle import user_turn
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
proof = pytest.mark.proof
WIDE = Image.blend(scene(0, (200, 130)), noise(200, 130), 0.3)
TALL = Image.blend(scene(1, (70, 150)), noise(70, 150), 0.3)
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
QUESTION = [user_turn("What?", [WIDE, TALL])]
FORCED = list(range(60, 72))
oracle_of = cache(GemmaOracle)


def only(*quick):
    """Every kind of checkpoint. The others are proofs."""
    return [kind if kind in quick else pytest.param(kind, marks=proof) for kind in KINDS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: gemma_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    return cache(lambda kind: as_published(saved(kind), tmp_path_factory.mktemp(kind) / kind, kind))


@pytest.fixture(scope="module")
def model_of(published):
    return cache(lambda kind: exact(published(kind)))


def exact(checkpoint, **options):
    return foveal.load(checkpoint, precision="f32", **options)


@cache
def reference(checkpoint):
    """transformers' visual tokens, and its logits before each of the forced tokens from one pass over all."""
    oracle = oracle_of(checkpoint)
    inputs = followed_by(oracle.inputs(QUESTION), FORCED[:-1])
    with torch.no_grad():
        return oracle.features(inputs), oracle.model(**inputs).logits[0, -len(FORCED) :].numpy()


def results(model):
    features = np.concatenate([model.encode(each).embeddings for each in (WIDE, TALL)])
    return features, np.array(model._forced(QUESTION, [], {}, FORCED))


def errors(model, checkpoint):
    """For the visual tokens and for the logits: each row's error over the reference's length, averaged."""
    return np.array(
        [
            relative_error(ours, theirs)
            for ours, theirs in zip(results(model), reference(checkpoint), strict=True)
        ]
    )


@pytest.mark.parametrize("kind", only(SMALL, THIRD))
def test_the_published_layout(kind, saved, model_of, film):
    """The conversations follow each other in one model, so each takes over memory that another has used."""
    model, oracle = model_of(kind), oracle_of(saved(kind))
    first = [
        user_turn("What happens?", [WIDE]) if kind == THIRD else user_turn("What happens?", videos=[film])
    ]
    second = [*first, ANSWER, user_turn("And this?", [TALL])]
    for messages in ([user_turn("What is 17 times 23? " * 4)], [user_turn("Why?", [TALL])], first):
        assert len(built(model, messages).token_ids) > WINDOW
        assert_same_model(model, oracle, messages, tokens=3)

    _, _, greedy = oracle.answer(second, 3)
    answer = model.generate(second, max_tokens=3, temperature=0)
    assert answer.cached_tokens > built(model, first).spans[0].rows[-1]
    assert answer.token_ids == greedy
    assert_same_model(model, oracle, second, tokens=1)


@pytest.mark.parametrize("kind", only(MIXTURE))
def test_a_chunk_does_not_end_inside_a_picture(kind, saved):
    model = exact(saved(kind))
    messages = [user_turn("t" * 220), ANSWER, user_turn("Which?", [WIDE, TALL])]
    chunk, work = model._engine.graphs.chunk, count_work(model)
    rows = built(model, messages).spans[0].rows
    assert rows[0] < chunk < rows[-1]
    assert_same_model(model, oracle_of(saved(kind)), messages, tokens=2)
    ends = np.cumsum([tokens for _, tokens, _ in work["runs"]])
    assert ends[0] < len(built(model, messages).token_ids)
    assert kind == SMALL or not set(ends[:2]) & set(rows[1:])  # in that one, visual tokens are causal


@pytest.mark.parametrize("kind", only(UNIFIED))
def test_todays_layout_at_every_step_of_an_answer(kind, saved):
    for ours, theirs in zip(results(exact(saved(kind))), reference(saved(kind)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


@proof
@pytest.mark.parametrize("kind", [UNIFIED, THIRD])
def test_tensors_under_the_names_that_they_have_in_memory(kind, saved, tmp_path):
    checkpoint = copy(saved(kind), tmp_path / kind)
    oracle_of(saved(kind)).model.save_pretrained(checkpoint, save_original_format=False)
    assert (
        load_file(checkpoint / "model.safetensors").keys()
        != load_file(saved(kind) / "model.safetensors").keys()
    )
    assert errors(exact(checkpoint), saved(kind)).max() < 1e-4


@needs_published
@pytest.mark.parametrize(
    ("kind", "name"), [(SMALL, "gemma-4-E2B-it"), (MIXTURE, "gemma-4-31B-it"), (THIRD, "gemma-3-4b-it")]
)
@proof
def test_the_published_templates(kind, name, saved, film, tmp_path):
    checkpoint, (source,) = copy(saved(kind), tmp_path / kind), (PUBLISHED / name).glob("chat_template.*")
    (checkpoint / "chat_template.jinja").unlink()
    shutil.copyfile(source, checkpoint / source.name)
    model, oracle = exact(checkpoint), GemmaOracle(checkpoint)
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    last = user_turn(" And?\n", [TALL], [] if kind == THIRD else [film])
    last["content"].insert(0, {"type": "text", "text": "Look:\n"})
    for messages in (QUESTION, [system, *QUESTION, ANSWER, last]):
        assert_same_model(model, oracle, messages, tokens=2)


# Of `errors`, as quantisation explains them. A vision encoder never has fewer than 8 bits.
LIMITS = {"f32": (1e-4, 1e-4), "f16": (0.01, 0.02), "int8": (0.06, 0.1), "int4": (0.06, 0.3)}
FORMS = [("f16", "stock"), ("f16", "cuda"), *product(["int8", "int4"], ["kernels", "stock", "cuda"])]


@pytest.mark.parametrize(
    ("precision", "form"),
    [each if each == ("int8", "kernels") else pytest.param(*each, marks=proof) for each in FORMS],
)
@pytest.mark.parametrize("kind", only(SMALL, MIXTURE))
def test_every_precision_in_every_form(kind, precision, form, saved, monkeypatch, tmp_path):
    if form == "kernels" and not kernels.runnable():
        pytest.skip("this CPU runs no build of the kernels")
    if (kind, form) == (MIXTURE, "cuda"):
        pytest.skip("only ONNX Runtime's CUDA provider has experts with a GELU gate")
    if form == "stock":
        monkeypatch.setenv("FOVEAL_KERNELS", "off")
    if form == "cuda":
        monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
        model = foveal.load(foveal.export(saved(kind), tmp_path, target="cuda", precision=precision))
    else:
        model = foveal.load(saved(kind), precision=precision)
    assert [bool(stage.kernels) for stage in model._engine.graphs.stages] == [form == "kernels"]
    np.testing.assert_array_less(errors(model, saved(kind)), LIMITS[precision])


@needs_kernels
@pytest.mark.parametrize("kind", [SMALL, pytest.param(MIXTURE, marks=proof)])
def test_a_block_is_seven_products_and_one_attention(kind, saved, tmp_path):
    folder = foveal.export(saved(kind), tmp_path, precision="int8")
    kinds = [node.op_type for node in ir.load(tuned(folder / "vision.onnx"), format="protobuf").graph]
    blocks = kinds[kinds.index("RowProduct") : len(kinds) - kinds[::-1].index("RowProduct")]
    assert Counter(blocks) == {"RowProduct": 14, "Attention": 2}


@needs_kernels
@proof
@pytest.mark.parametrize("kind", KINDS)
def test_unequal_requests_in_a_batch_get_the_same_bits(kind, saved):
    requests = [
        {"prompt": "What is this? " * words, "media": media, "max_tokens": 9 - len(media)}
        for words, media in [(1, []), (20, [WIDE]), (7, [TALL, WIDE])]
    ]
    together = forced_together(foveal.load(saved(kind), precision="int8"), requests)
    for request, logits in zip(requests, together, strict=True):
        (alone,) = forced_together(foveal.load(saved(kind), precision="int8"), [request])
        np.testing.assert_array_equal(logits, alone)


def in_weights(suffix, change):
    """Takes a part out of the model by giving it weights with which it does nothing."""

    def remove(checkpoint, monkeypatch):
        def edit(tensors):
            for name in tensors:
                if name.endswith(suffix) and "language_model" not in name:
                    change(tensors[name])

        edit_tensors(checkpoint, edit)

    return remove


def unclamped(*ends):
    suffixes = tuple(f"{end}_{bound}" for end in ends for bound in ("min", "max"))
    return in_weights(suffixes, lambda bound: bound.mul_(math.inf))


def in_blocks(**changes):
    def remove(checkpoint, monkeypatch):
        monkeypatch.setattr(fourth_model, "BlockLayout", lambda **fields: BlockLayout(**fields | changes))

    return remove


def in_result(owner, name, change):
    def remove(checkpoint, monkeypatch):
        whole = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: change(whole(*given)))

    return remove


def in_processor(**changes):
    def remove(checkpoint, monkeypatch):
        stated = json.loads((path := checkpoint / "processor_config.json").read_text())
        edit_json(path, image_processor=stated["image_processor"] | changes)

    return remove


def pooled_by_rows(layout):
    """Each visual token takes nine patches that follow each other, and not a square of them."""

    def feeds():
        for feed in layout.feeds():
            yield feed | {"token_patches": np.sort(feed["token_patches"], axis=None).reshape(-1, 9)}

    return replace(layout, feeds=feeds)


def without_output_norms(checkpoint, monkeypatch):
    def drop(tensors):
        for name in [each for each in tensors if "vision_tower" in each and ".post_" in each]:
            del tensors[name]

    edit_tensors(checkpoint, drop)
    in_blocks(output_norms=None)(checkpoint, monkeypatch)


def ones(values):
    values.fill_(1)


def causal_pictures(settings):
    return in_result(settings, "decoder", lambda config: replace(config, two_way_layers=frozenset()))


zeros = torch.Tensor.zero_
REMOVALS = {
    "the inputs' clamps": (SMALL, unclamped("input")),
    "the outputs' clamps": (SMALL, unclamped("output")),
    "the key's own clamp": (SMALL, unclamped("k_proj.input")),
    "the gate's clamp": (SMALL, unclamped("gate_proj.output")),
    "the clamp after the gate": (SMALL, unclamped("down_proj.input")),
    "the heads' gains": (SMALL, in_weights(("q_norm.weight", "k_norm.weight"), lambda gain: gain.fill_(0.7))),
    "the value's norm": (MIXTURE, in_blocks(value_norm=False)),
    "the scores' scale": (SMALL, in_blocks(unscaled_scores=False)),
    "pairs within each axis": (SMALL, in_blocks(rotates_by_axis=False)),
    "the column before the row": (
        SMALL,
        in_result(fourth.TowerSettings, "rope", lambda rope: replace(rope, axes=rope.axes[::-1])),
    ),
    "the outputs' norms": (SMALL, without_output_norms),
    "the columns' embeddings": (
        SMALL,
        in_weights("position_embedding_table", lambda table: table[0].zero_()),
    ),
    "the rows' embeddings": (SMALL, in_weights("position_embedding_table", lambda table: table[1].zero_())),
    "the pixels' range": (SMALL, in_processor(do_normalize=True, image_mean=[-1] * 3, image_std=[2] * 3)),
    "square pooling": (SMALL, in_result(BudgetInputs, "lay_out_picture", pooled_by_rows)),
    "the standard bias": (MIXTURE, in_weights("std_bias", zeros)),
    "the standard scale": (MIXTURE, in_weights("std_scale", ones)),
    "the root of the width": (MIXTURE, in_weights("std_bias", lambda bias: bias.mul_(40**0.5))),
    "two-way pictures": (MIXTURE, causal_pictures(fourth.Gemma4TextSettings)),
    "12B's positions": (UNIFIED, in_weights("pos_embedding", zeros)),
    "12B's norms": (UNIFIED, in_weights(("ln1.weight", "ln2.weight", "pos_norm.weight"), ones)),
    "12B's two-way pictures": (UNIFIED, causal_pictures(fourth.Gemma4TextSettings)),
    "Gemma 3's positions": (THIRD, in_weights("position_embedding.weight", zeros)),
    "Gemma 3's gain": (THIRD, in_weights("mm_soft_emb_norm.weight", zeros)),
    "Gemma 3's offset of the gain": (THIRD, in_weights("mm_soft_emb_norm.weight", lambda gain: gain.sub_(1))),
    "Gemma 3's filter": (THIRD, in_processor(resample=0)),
    "Gemma 3's two-way pictures": (THIRD, causal_pictures(third.Gemma3TextSettings)),
}
_QUICK_REMOVALS = ("the key's own clamp", "two-way pictures")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name,
            precision,
            marks=[*kernels_mark, *[proof] * (not kernels_mark or name not in _QUICK_REMOVALS)],
        )
        for name in REMOVALS
        for precision, kernels_mark in [("f32", []), ("int8", [needs_kernels])]
    ],
)
def test_the_comparison_fails_when_a_part_is_removed(name, precision, saved, tmp_path, monkeypatch):
    kind, remove = REMOVALS[name]
    remove(checkpoint := copy(saved(kind), tmp_path / "checkpoint"), monkeypatch)
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", precision=precision))
    assert (errors(model, saved(kind)) / LIMITS[precision]).max() > 1.5


@proof
@pytest.mark.parametrize("kind", KINDS)
def test_lora_on_every_linear_layer(kind, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.adapters.Oracle", GemmaOracle)
    linear = [
        name
        for name, module in oracle_of(saved(kind)).model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    ]
    oracle = train(saved(kind), tmp_path, target_modules=linear)
    assert_same_model(model := exact(tmp_path), oracle, QUESTION, tokens=3)
    assert errors(model, saved(kind)).min() > 0.1


@pytest.mark.parametrize("kind", only(SMALL))
def test_verify_passes(kind, published):
    report = verify(published(kind), precision="f32")
    assert (report.first_difference, report.skipped, report.stages[-1].name) == (None, [], "greedy text")
    assert "transformers" in report.reference


@pytest.mark.parametrize("kind", only(THIRD))
def test_run_serve_and_inspect(kind, saved, published, model_of, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    ids, _, greedy = oracle_of(saved(kind)).answer([user_turn("What?", [WIDE])], 4)
    options = ["--precision", "f32", "--max-tokens", 4, "--temperature", 0, "--json"]
    ran = json.loads(cli("run", "What?", path, "-m", published(kind), *options, check=True).stdout)
    assert (ran["prompt_tokens"], ran["token_ids"]) == (len(ids), greedy)

    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    with serving.serving(model_of(kind)) as served:
        reply = served.chat(serving.image(WIDE), "What?", max_tokens=4)
        refusal = served.http.post("/v1/chat/completions", json={"messages": [serving.user(sound)]})
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (len(ids), ran["text"])
    assert refusal.status_code == 400
    assert "takes no audio" in refusal.json()["error"]["message"]

    facts = json.loads(cli("inspect", published(kind), "--json", check=True).stdout)
    assert facts["family"] == ("gemma3" if kind == THIRD else "gemma4")


@proof
@pytest.mark.parametrize("kind", KINDS)
def test_text_only_export(kind, saved, tmp_path):
    alone = foveal.load(foveal.export(saved(kind), tmp_path, precision="f32", text_only=True))
    assert_same_model(alone, oracle_of(saved(kind)), [user_turn("Why?")], tokens=4)


@pytest.mark.parametrize("kind", [SMALL, THIRD])
@pytest.mark.parametrize("target", ["static", "genai"])
def test_other_targets_are_refused_before_the_weights_are_fetched(kind, target, saved, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "shards")
    with pytest.raises(foveal.ModelError, match="window"):
        foveal.export(saved(kind), tmp_path / target, target=target)


@pytest.mark.parametrize("kind", [SMALL, THIRD])
def test_typed_markers_stay_text(kind, model_of):
    model, typed = model_of(kind), "<start_of_image><image_soft_token><|image><|image|><|video|><|audio|>"
    plain, ours = (built(model, [user_turn(text, [TALL])]) for text in ("PLAIN", typed))
    decode = model._prompts.tokenizer.decode
    assert decode(ours.token_ids) == decode(plain.token_ids).replace("PLAIN", typed)
    assert [span.rows.tolist() for span in ours.spans] == [span.rows.tolist() for span in plain.spans]


def test_audio_is_refused_and_so_is_video_in_gemma_3(model_of, film):
    for kind in ("audio", "audio_url", "input_audio"):
        with pytest.raises(foveal.RequestError, match=f"{kind} part, but Foveal takes no audio"):
            model_of(SMALL).generate([{"role": "user", "content": [{"type": kind, kind: "voice.wav"}]}])
    with pytest.raises(foveal.RequestError, match="Gemma 3 takes images, and no video"):
        model_of(THIRD).generate("What happens?", [film])


def test_an_encoded_video_gives_the_same_logits(model_of, film):
    model = model_of(SMALL)
    encoded = model.encode(film)
    np.testing.assert_allclose(
        model.logits("What?", [encoded]), model.logits("What?", [film]), rtol=0, atol=1e-4
    )
    with pytest.raises(foveal.MediaError, match="has no grid"):
        model.logits("What?", [foveal.EncodedMedium(encoded.embeddings, (1, 40, 40))])


def real_inputs():
    """Those of the published models, which are the processors' defaults."""
    sizing = fourth.ImageProcessorSettings().sizing(), fourth.VideoProcessorSettings().sizing()
    sizes = fourth.TowerSettings.model_validate({}).patches()
    return BudgetInputs(**sizes, image=sizing[0], video=sizing[1], max_frames=32, fps=None)


def grid_of(size, **framing):
    picture = Picture(size, b"", None)
    return real_inputs().lay_out_picture(picture, Framing(**framing)).outline.grid[1:]


@given(
    size=st.tuples(
        *[st.one_of(st.integers(1, 12), st.integers(1, 9000), st.sampled_from([48, 672, 960]))] * 2
    ),
    budget=st.sampled_from([70, 140, 280, 560, 1120]),
    spare=st.integers(0, 69 * 48**2),
)
def test_max_pixels_chooses_a_budget_and_the_size_is_that_of_transformers(size, budget, spare):
    theirs = get_aspect_ratio_preserving_size(size[1], size[0], 16, 9 * budget, 3)
    assert tuple(48 * side for side in grid_of(size, max_pixels=budget * 48**2 + spare)) == theirs


@pytest.mark.parametrize(
    ("size", "framing", "tokens"),
    [
        ((640, 480), {}, 266),
        ((640, 480), {"detail": "low"}, 63),
        ((640, 480), {"detail": "low", "max_pixels": 10**7}, 63),
        ((640, 480), {"max_pixels": 10**7}, 1064),
        ((300, 225), {"detail": "auto"}, 63),
        ((600, 450), {"detail": "auto"}, 130),
        ((4000, 3000), {"detail": "auto"}, 266),
    ],
)
def test_detail_chooses_a_budget(size, framing, tokens):
    assert math.prod(grid_of(size, **framing)) == tokens


def test_limits_of_size_are_explained(model_of):
    with pytest.raises(foveal.RequestError, match="smallest budget, of 70 visual tokens, has 161,280"):
        grid_of((640, 480), max_pixels=161_279)
    with pytest.raises(foveal.MediaError, match="420 patches long, but this model has positions for 200"):
        model_of(SMALL).logits("What?", [noise(4000, 10)])


@pytest.mark.parametrize(
    ("framing", "theirs"),
    [
        ({}, {}),
        ({"max_frames": 7}, {"num_frames": 7}),
        ({"max_frames": 500}, {"num_frames": 13}),  # transformers refuses more frames than there are
        ({"fps": 0.1, "max_frames": 50}, {"num_frames": 9}),
        ({"fps": 0.1}, {}),
        ({"max_pixels": 140 * 12**2}, {"max_soft_tokens": 140}),
    ],
)
def test_frames_and_their_times(framing, theirs, saved, model_of, long_film):
    messages = [user_turn("When?", videos=[long_film])]
    ids = oracle_of(saved(SMALL)).inputs(messages, **theirs)["input_ids"][0].tolist()
    assert built(model_of(SMALL), messages, **framing).token_ids == ids


@pytest.fixture(scope="module")
def long_film(tmp_path_factory):
    """91 seconds, so that its times have minutes."""
    return write_film(
        tmp_path_factory.mktemp("film") / "long.mp4", count=13, rate=Fraction(1, 7), size=(64, 16)
    )


def test_bounds_that_are_infinite_or_pickled(saved, tmp_path):
    """A new model's bounds are infinite. NaN is still taken for damage."""
    unclamped("input")(checkpoint := copy(saved(SMALL), tmp_path / "pickled"), None)
    features = reference(checkpoint)[0]
    tensors = load_file(checkpoint / "model.safetensors")
    torch.save(tensors, checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    np.testing.assert_allclose(results(exact(checkpoint))[0], features, rtol=0, atol=1e-3)

    in_weights("0.mlp.up_proj.output_max", lambda bound: bound.fill_(math.nan))(
        damaged := copy(saved(SMALL), tmp_path / "damaged"), None
    )
    with pytest.raises(foveal.ModelError, match="output_max holds NaN"):
        exact(damaged)


@pytest.mark.parametrize(
    ("kind", "section", "change", "message"),
    [
        (SMALL, "vision_config", {"num_key_value_heads": 1}, "num_key_value_heads must both be"),
        (SMALL, "vision_config", {"rope_parameters": {"rope_type": "linear"}}, "rope_type"),
        (SMALL, "vision_config", {"pooling_kernel_size": 2}, "disagree about patch_size or pooling"),
        (SMALL, "image_processor", {"max_soft_tokens": 100}, "70, 140, 280, 560 or 1120"),
        (SMALL, "video_processor", {"do_resize": False}, "do_resize"),
        (THIRD, "vision_config", {"image_size": 60}, "15x15 patches cannot be pooled"),
        (THIRD, "vision_config", {"model_type": "clip_vision_model"}, "model_type"),
        (THIRD, "image_processor", {"do_pan_and_scan": True}, "does not cut images into crops"),
        (THIRD, "image_processor", {"size": {"height": 64, "width": 32}}, "images of 32x64"),
    ],
)
def test_settings_of_another_model_are_refused(kind, section, change, message, saved, tmp_path):
    for name in ("config.json", "processor_config.json"):
        stated = json.loads((saved(kind) / name).read_text())
        stated |= {section: stated[section] | change} if section in stated else {}
        (tmp_path / name).write_text(json.dumps(stated))
    checkpoint = locate(tmp_path)
    with pytest.raises(foveal.ModelError, match=message):
        family_of(checkpoint).read(checkpoint)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fourth.TowerSettings, "Gemma4VisionConfig"),
        (fourth.EmbedderSettings, "Gemma4UnifiedVisionConfig"),
        (fourth.ImageProcessorSettings, "Gemma4ImageProcessorPil"),
        (fourth.ImageProcessorSettings, "Gemma4UnifiedImageProcessor"),
        (fourth.VideoProcessorSettings, "Gemma4VideoProcessor"),
        (fourth.VideoProcessorSettings, "Gemma4UnifiedVideoProcessor"),
        (third.VisionSettings, "SiglipVisionConfig"),
        (third.ProcessorSettings, "Gemma3ImageProcessorPil"),
    ],
)
def test_defaults_are_those_of_transformers(ours, theirs):
    stated = json.loads(json.dumps(getattr(hf, theirs)().to_dict()).replace('"axial"', '"default"'))
    assert len(stated.keys() & ours.model_fields.keys()) >= 5
    assert ours.model_validate({}).model_dump() == ours.model_validate(stated).model_dump()
