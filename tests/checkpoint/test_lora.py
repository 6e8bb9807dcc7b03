"""Adapters written by PEFT, against PEFT running them unmerged."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import foveal
from foveal.checkpoint import stored
from tests.support.adapters import ADAPTERS, ATTENTION, train
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.helpers import assert_same_model
from tests.support.oracle import Oracle, user_turn
from tests.support.qwen_checkpoints import qwen_checkpoint

MESSAGES = [user_turn("What is this?", [noise(120, 70)])]


def assert_merged(adapter, oracle, base):
    model = foveal.load(adapter, precision="f32")
    assert_same_model(model, oracle, MESSAGES)
    assert np.abs(model.logits(MESSAGES) - foveal.load(base, precision="f32").logits(MESSAGES)).max() > 0.05


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_CHUNK_VALUES", 1500)  # several chunks to each tensor
    base = qwen("qwen2_5_vl")
    assert_merged(tmp_path, train(base, tmp_path, **ADAPTERS[name]), base)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_tied_base(settings, tmp_path):
    base = qwen_checkpoint(tmp_path / "base", "qwen3_vl", tied=True)
    assert_merged(tmp_path / "adapter", train(base, tmp_path / "adapter", **settings), base)


@pytest.fixture
def trained(qwen, tmp_path):
    return tmp_path / "adapter", train(
        qwen("qwen2_vl"), tmp_path / "adapter", target_modules=[*ATTENTION, "qkv"]
    )


def test_an_adapter_with_the_first_names(trained, qwen):
    def rename(tensors):
        return {
            name.replace("model.language_model.", "model.").replace(
                "model.model.visual.", "model.visual."
            ): tensor
            for name, tensor in tensors.items()
        }

    edit_adapter(trained[0], rename)
    assert_merged(*trained, qwen("qwen2_vl"))


def test_a_base_beside_the_adapter_or_around_it(trained, qwen, tmp_path, caplog):
    adapter, oracle = trained
    base = copy(qwen("qwen2_vl", first_release=True), tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    assert_merged(adapter, oracle, qwen("qwen2_vl"))
    for path in adapter.glob("adapter_*"):
        path.rename(base / path.name)
    assert_merged(base, oracle, qwen("qwen2_vl"))
    assert "If the model is already merged" in caplog.text
    (base / "adapter_model.safetensors").unlink()
    assert_same_model(foveal.load(base, precision="f32"), Oracle(qwen("qwen2_vl")), MESSAGES)
    assert "none is applied" in caplog.text


def test_the_adapters_own_processor_wins(trained):
    adapter, _ = trained
    (adapter / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 784, "max_pixels": 2 * 784}))
    assert len(foveal.load(adapter).encode(noise(120, 70)).embeddings) == 1


def test_a_changed_base_is_compiled_again(trained, qwen, tmp_path):
    adapter, base = trained[0], copy(qwen("qwen2_vl"), tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    before = foveal.load(adapter).logits("Hello")
    qwen_checkpoint(base, "qwen2_vl", seed=2)
    assert np.abs(foveal.load(adapter).logits("Hello") - before).max() > 0.5


Q = "base_model.model.model.language_model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {name.replace("layers.1", "layers.7"): x for name, x in tensors.items()},
            r"layers\.7.* no place",
        ),
        (lambda tensors: tensors | {f"{Q}.lora_E": torch.ones(4)}, "lora_E has no place"),
        (
            lambda tensors: {name: x for name, x in tensors.items() if name != f"{Q}.lora_B.weight"},
            "not the B",
        ),
        (
            lambda tensors: tensors | {f"{Q}.lora_A.weight": torch.ones(4, 8)},
            r"lora_A.weight has shape \[4, 8\]",
        ),
        (lambda tensors: {}, "holds no tensors"),
    ],
)
def test_wrong_tensors(change, message, trained):
    edit_adapter(trained[0], change)
    with pytest.raises(foveal.ModelError, match=message):
        foveal.load(trained[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "rewrite the base weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "merge the adapter with PEFT"),
        ({"use_dora": True}, "not the magnitude"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base.*base_model_name_or_path"),
    ],
)
def test_wrong_settings(change, message, trained):
    edit_json(trained[0] / "adapter_config.json", **change)
    with pytest.raises(foveal.ModelError, match=message):
        foveal.load(trained[0], offline=True)
