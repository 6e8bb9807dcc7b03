"""Folders for onnxruntime-genai: it gives the tokens that Foveal and transformers do."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import foveal
from tests.support.checkpoints import copy, edit_json, noise, text_checkpoint
from tests.support.document_checkpoints import GLM, LIGHTON, MINISTRAL, document_checkpoint
from tests.support.films import every_frame, write_film
from tests.support.helpers import ROOT, assert_refused, cli, prompt_ids
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen3_5_checkpoints import DENSE, MIXTURE, qwen3_5_checkpoint
from tests.support.qwen_checkpoints import HYPERCLOVAX
from tests.support.remote_checkpoints import QWEN_VL, VIDEOCHAT, videochat_checkpoint
from tests.support.videochat_reference import VideoChat

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
MARKED = "<|vision_start|><|image_pad|><|vision_end|>"
NUMBERS = itertools.count()
GREEDY = {"max_tokens": 8, "temperature": 0}


def stock(folder, *requests):
    requests = json.dumps([{"folder": folder} | each for each in requests], default=str)
    script = [sys.executable, "-P", ROOT / "tests" / "support" / "stock_genai.py"]
    result = subprocess.run(script, input=requests, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def exported(checkpoint, tmp_path, precision="f32", **options):
    return foveal.export(checkpoint, tmp_path / "genai", target="genai", precision=precision, **options)


def saved(pictures, folder):
    paths = [folder / f"{next(NUMBERS)}.png" for _ in pictures]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    return paths


def asking(pictures, folder):
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": parts}], "images": saved(pictures, folder)}


def assert_answers(reply, ids, logits, tokens):
    assert reply.get("ids") == ids, reply.get("error")
    np.testing.assert_allclose(reply["logits"][0], logits, rtol=0, atol=1e-3)
    assert reply["tokens"][0] == tokens


def own_answer(model, messages):
    return prompt_ids(model, messages), model.logits(messages), model.generate(messages, **GREEDY).token_ids


@pytest.mark.parametrize("kind", QWENS)
def test_qwen_from_image_files(kind, qwen, tmp_path):
    folder, oracle = exported(qwen(kind, True), tmp_path), Oracle(qwen(kind))
    cases = [
        [],
        [noise(200, 90)],  # its last windows are cut short, across and down
        [noise(30, 25), noise(600, 400)],  # one is enlarged, and one shrunk
        [noise(120, 120), noise(60, 60), noise(61, 61)],  # padded, they have just twice their patches
    ]
    model = foveal.load(folder)
    for pictures, reply in zip(
        cases, stock(folder, *(asking(each, tmp_path) for each in cases)), strict=True
    ):
        messages = [user_turn("What is this?", pictures)]
        assert_answers(reply, *oracle.answer(messages, 8))
        assert_answers(reply, *own_answer(model, messages))


@pytest.mark.parametrize("kind", [*QWENS[:3], DENSE])
def test_qwen_video_from_tensors(kind, qwen, tmp_path):
    checkpoint = qwen3_5_checkpoint(tmp_path / kind) if kind == DENSE else qwen(kind)
    film = write_film(tmp_path / "film.mp4", count=30, size=(150, 100))
    oracle = Oracle(checkpoint)
    inputs = oracle.inputs([user_turn("What happens?", videos=[film])])
    grid = inputs["video_grid_thw"].numpy()
    tensors = {
        "pixel_values": inputs["pixel_values_videos"].numpy(),
        "image_grid_thw": grid,
        "num_image_tokens": grid.prod(axis=1) // 4,
        "video_grid_thw": np.array([[1, *grid[0, 1:]]] * grid[0, 0]) if "qwen3" in kind else grid,
    }
    if kind == "qwen2_5_vl":
        tensors["second_per_grid_ts"] = inputs["second_per_grid_ts"].float().numpy()
    np.savez(path := tmp_path / "video.npz", **tensors)
    (reply,) = stock(exported(checkpoint, tmp_path), {"ids": inputs["input_ids"].tolist(), "tensors": path})
    assert grid[0, 0] == 3
    assert_answers(reply, *oracle.continue_from(inputs, 8))


@pytest.mark.parametrize("kind", [DENSE, MIXTURE])
def test_qwen3_5_from_image_files_and_over_two_turns(kind, tmp_path):
    checkpoint = qwen3_5_checkpoint(tmp_path / kind, kind)
    folder, oracle = exported(checkpoint, tmp_path), Oracle(checkpoint)
    cases = [[], [noise(200, 90), noise(60, 60)]]
    first, second = oracle.inputs([user_turn("Hello there")])["input_ids"][0].tolist(), [60, 61, 62]
    turn, *replies = stock(
        folder, {"ids": first, "then": second}, *(asking(each, tmp_path) for each in cases)
    )
    for pictures, reply in zip(cases, replies, strict=True):
        assert_answers(reply, *oracle.answer([user_turn("What is this?", pictures)], 8))
    whole = oracle.model(torch.tensor([first + turn["tokens"][0] + second])).logits[0, -1].detach()
    np.testing.assert_allclose(turn["logits"][0], whole, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", [DENSE, "qwen3_5_moe_text"])
def test_qwen3_5_as_a_text_model_refuses_padding_and_beams(kind, tmp_path):
    checkpoint = qwen3_5_checkpoint(tmp_path / kind, kind)
    folder, oracle = exported(checkpoint, tmp_path, text_only=True), Oracle(checkpoint)
    pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    prompts = [[1, 40, 41, 42, 43], [1, 50, 51, 52, 53]]
    padded, beams = [prompts[0], [1, 50, 51, pad, pad]], {"num_beams": 3, "max_length": 9}
    even, uneven, searched = stock(
        folder, {"ids": prompts}, {"ids": padded}, {"ids": prompts[0], "search": beams}
    )
    for row, ids in enumerate(prompts):
        _, logits, tokens = oracle.continue_from({"input_ids": torch.tensor([ids])}, 8)
        np.testing.assert_allclose(even["logits"][row], logits, rtol=0, atol=1e-3)
        assert even["tokens"][row] == tokens
    assert "cannot search with beams" in searched["error"]
    assert "need the same length" in uneven["error"]


def test_qwen3_5_keeps_combining_marks_with_their_letters(tmp_path):
    checkpoint, text = qwen3_5_checkpoint(tmp_path / "own", "qwen3_5_text"), "नमस्ते สวัสดี"
    # This vocabulary has tokens that reach across the marks, which Qwen2's rule would never give.
    trained = hf.AutoTokenizer.from_pretrained(checkpoint).train_new_from_iterator([text], 384)
    trained.save_pretrained(checkpoint)
    messages = [{"role": "user", "content": text}]
    (reply,) = stock(exported(checkpoint, tmp_path), {"messages": messages, "tokens": 1})
    assert len(trained.tokenize(text)) == 2
    assert reply.get("ids") == trained.apply_chat_template(messages, return_dict=False), reply.get("error")


def test_the_documented_program(qwen, tmp_path):
    checkpoint, sign = copy(qwen("qwen3_vl"), tmp_path / "own"), ROOT / "examples" / "sign.png"
    question = {"prompt": "When does the bakery open?", "media": [sign]}
    early = foveal.load(qwen("qwen3_vl"), precision="f32").generate(**question, **GREEDY).token_ids[-1]
    edit_json(checkpoint / "generation_config.json", eos_token_id=[2, early])
    folder = foveal.export(checkpoint, tmp_path / "qwen", target="genai", precision="f32")
    (tmp_path / "examples").symlink_to(sign.parent)
    program = (ROOT / "docs" / "genai.md").read_text().split("```python")[1].split("```")[0]
    program += "print('', generator.get_sequence(0)[inputs['input_ids'].shape()[1]:].tolist(), sep='\\n')"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (
        json.loads(result.stdout.splitlines()[-1]) == foveal.load(folder).generate(**question).token_ids[:-1]
    )


@pytest.mark.parametrize("precision", ["f16", "int8", "int4"])
def test_every_precision_is_what_the_stock_operators_give_here(precision, qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", "off")
    folder, pictures = exported(qwen("qwen2_5_vl"), tmp_path, precision), [noise(200, 90)]
    (reply,) = stock(folder, asking(pictures, tmp_path))
    ids, logits, _ = own_answer(foveal.load(folder), [user_turn("What is this?", pictures)])
    assert reply["ids"] == ids
    # The two sides' pixels differ in their last bit, and that moves some rounded activations by a level.
    assert np.linalg.norm(reply["logits"][0] - logits) < 0.05 * np.linalg.norm(logits)


def test_settings_of_qwen3(qwen, tmp_path):
    edit_json(
        (checkpoint := copy(qwen("qwen3_vl"), tmp_path / "own")) / "generation_config.json",
        do_sample=True,
        top_p=0.8,
        repetition_penalty=1.1,
    )
    folder = tmp_path / "genai"
    assert cli("export", checkpoint, "-o", folder, "--target", "genai").returncode == 0
    config = json.loads((folder / "genai_config.json").read_text())
    model, vision = config["model"], config["model"]["vision"]
    assert (model["type"], vision["patch_size"], model["decoder"]["hidden_size"]) == ("qwen3_vl", 16, 3 * 64)
    assert vision.keys() >= {"window_size", "tokens_per_second"}
    assert model["video_token_id"] == model["image_token_id"] + 1
    assert config["search"].items() >= {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.1}.items()
    assert "error" not in stock(folder, asking([noise(64, 64)], tmp_path))[0]
    assert json.loads(cli("inspect", folder, "--json").stdout)["target"] == "genai"


def test_videochat_from_frames(qwen, tmp_path):
    folder, reference = exported(qwen(VIDEOCHAT), tmp_path), VideoChat(qwen(VIDEOCHAT))
    film = write_film(tmp_path / "film.mp4", count=8, size=(150, 100))
    frames = saved([Image.fromarray(frame) for frame in every_frame(film)], tmp_path)
    words = "\nThe video lasts for 0.80 seconds, and 8 frames are uniformly sampled from it. What happens?"
    picture = noise(90, 70)
    one = {"model": {"vision": {"num_visual_tokens": 64}}}

    def request(paths, text):
        return {"messages": [{"role": "user", "content": MARKED * len(paths) + text}], "images": paths}

    video, view, uneven, unsaid = stock(
        folder,
        request(frames, words),
        request(saved([picture], tmp_path), "\nWhat is this?") | {"overlay": one},
        request(frames[:6], words),
        request(frames[:1], words),
    )
    model, messages = foveal.load(folder), [user_turn("What happens?", videos=[film])]
    length, logits = reference.logits(messages, video["tokens"][0])
    assert (len(video["ids"]), video["tokens"][0]) == (length, logits.argmax(axis=1).tolist())
    np.testing.assert_allclose(video["logits"][0], logits[0], rtol=0, atol=1e-3)
    assert model.generate(messages, **GREEDY).token_ids == video["tokens"][0]
    assert model.generate("What is this?", [picture], detail="low", **GREEDY).token_ids == view["tokens"][0]
    assert "a multiple of 4" in uneven["error"]
    assert "error" in unsaid


def test_videochat_text_only_is_plain_qwen2(qwen, tmp_path):
    folder = exported(qwen(VIDEOCHAT), tmp_path, text_only=True)
    assert json.loads((folder / "genai_config.json").read_text())["model"]["type"] == "qwen2"
    own = own_answer(foveal.load(folder), messages := [user_turn("Name a colour.")])
    for reply in stock(
        folder, {"ids": own[0]}, {"messages": [{"role": "user", "content": "Name a colour."}]}
    ):
        assert_answers(reply, *own)
    assert VideoChat(qwen(VIDEOCHAT)).logits(messages, own[2])[1].argmax(axis=1).tolist() == own[2]


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "qwen3_vl_moe", HYPERCLOVAX])
def test_text_only_of_other_families(kind, vlm, qwen, tmp_path):
    checkpoint = vlm if kind == "idefics3" else qwen(kind)
    messages = [user_turn("Name a colour.")]
    (reply,) = stock(exported(checkpoint, tmp_path, text_only=True), {"messages": messages})
    assert_answers(reply, *Oracle(checkpoint).answer(messages, 8))


@pytest.mark.proof
@pytest.mark.parametrize("kind", [GLM, LIGHTON, MINISTRAL, "qwen3"])
def test_text_only_of_the_document_models_and_qwen3(kind, tmp_path):
    checkpoint = (text_checkpoint if kind == "qwen3" else document_checkpoint)(tmp_path / kind, kind)
    ids = list(range(40, 100))
    (reply,) = stock(exported(checkpoint, tmp_path, text_only=kind != "qwen3"), {"ids": ids})
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int)}
    assert_answers(reply, *Oracle(checkpoint).continue_from(inputs, 8))


def test_uneven_batches_and_beams(llama, tmp_path):
    folder, oracle = exported(llama, tmp_path), Oracle(llama)
    pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    long, short = [1, 40, 41, pad, 43, 44, 45], [1, 50, 51]
    beams = {"num_beams": 3, "max_length": 9}
    batch, searched = stock(folder, {"ids": [long, short + [pad] * 4]}, {"ids": short, "search": beams})
    for row, ids in enumerate((long, short)):
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int)}
        _, logits, tokens = oracle.continue_from(inputs, 8)
        np.testing.assert_allclose(batch["logits"][row], logits, rtol=0, atol=1e-3)
        assert batch["tokens"][row] == tokens
    assert searched["best"] == oracle.model.generate(**inputs, **beams)[0].tolist()


def test_real_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = exported(name, tmp_path)
    messages = [{"role": "user", "content": "What is 12 + 30?  Answer in French,\n\nnot 한국어 🙂"}]
    (reply,) = stock(folder, {"messages": messages, "tokens": 8})
    assert_answers(reply, *Oracle(name).answer(messages, 8))
    assert_answers(reply, *own_answer(foveal.load(folder), messages))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("idefics3", {}, "none of its processors.*--text-only"),
        (HYPERCLOVAX, {}, "none of its processors.*--text-only"),
        (QWEN_VL, {"text_only": True}, "rotary base"),
        (VIDEOCHAT, {"hico": True}, "--no-hico"),
    ],
)
def test_refusals(kind, options, cause, vlm, qwen, tmp_path):
    checkpoint = vlm if kind == "idefics3" else qwen(kind)
    if options.get("hico"):
        checkpoint = videochat_checkpoint(tmp_path / "deep", num_hidden_layers=19)
    with pytest.raises(foveal.ModelError, match=cause):
        exported(checkpoint, tmp_path, **options)
    assert not (tmp_path / "genai").exists()


def test_refusal_of_a_vocabulary_with_no_room(qwen, tmp_path):
    checkpoint = copy(qwen(VIDEOCHAT), tmp_path / "full")
    edit_json(checkpoint / "config.json", vocab_size=300)
    assert_refused(cli("export", checkpoint, "-o", tmp_path / "genai", "--target", "genai"), "unused ids")


def test_later_turns_text_batches_and_edited_settings(qwen, tmp_path):
    folder = exported(qwen("qwen3_vl"), tmp_path)
    settings = json.loads((folder / "genai_config.json").read_text())
    edit_json(folder / "genai_config.json", search=settings["search"] | {"max_length": 999})
    pad, visual = (settings["model"][name] for name in ("pad_token_id", "image_token_id"))
    first, second = prompt_ids(foveal.load(folder), [user_turn("Hello there", [])]), [60, 61, 62]
    turn, even, uneven, unseen = stock(
        folder,
        {"ids": first, "then": second},
        {"ids": [first, first[::-1]]},
        {"ids": [first, first[:-4] + [pad] * 4]},
        asking([noise(90, 60)], tmp_path) | {"then": [60, visual, 62]},
    )
    edit_json(folder / "genai_config.json", model=settings["model"] | {"eos_token_id": even["tokens"][1][2]})
    whole, ended = stock(folder, {"ids": first + turn["tokens"][0] + second}, {"ids": [first, first[::-1]]})
    np.testing.assert_allclose(turn["logits"], whole["logits"], rtol=0, atol=1e-3)
    assert even["tokens"][0] == ended["tokens"][0] == turn["tokens"][0]
    assert ended["tokens"][1][-1] == pad
    assert "need the same length" in uneven["error"]
    assert "needs a new generator" in unseen["error"]
