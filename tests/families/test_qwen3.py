"""Text-only Qwen3, dense and mixture, against transformers."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf

import foveal
from foveal.checkpoint.source import locate
from foveal.checkpoint.tensors import AssumedTensors
from foveal.compiler.graphs import sketch
from foveal.compiler.recipe import Recipe
from foveal.families import qwen3
from foveal.runtime import devices, kernels
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_json, edit_tensors, text_checkpoint
from tests.support.forced_answers import relative_error
from tests.support.helpers import assert_same_model
from tests.support.oracle import Oracle
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
DENSE, MIXTURE = KINDS = ("qwen3", "qwen3_moe")
SETTINGS = {
    DENSE: {"tie_word_embeddings": True, "attention_bias": True},
    MIXTURE: {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}
QUESTION = [{"role": "user", "content": "What is 17 times 23, says the user to the cat?"}]
FORCED = list(range(40, 56))
INT8_LIMIT = 0.08
oracle_of = cache(Oracle)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def strengthen_experts(tensors):
        for name in (each for each in tensors if ".experts." in each):
            tensors[name] *= 8  # they were scaled as one stacked tensor, and would hardly count

    @cache
    def checkpoint(kind):
        folder = text_checkpoint(
            tmp_path_factory.mktemp(kind), kind, head_dim=32, rope_theta=300.0, **SETTINGS[kind]
        )
        edit_tensors(folder, strengthen_experts)
        return folder

    return checkpoint


def error(model, checkpoint):
    """The length of each step's error over the length of the reference's logits, averaged."""
    oracle = oracle_of(checkpoint)
    ids = oracle.inputs(QUESTION)["input_ids"][0].tolist() + FORCED[:-1]
    with torch.no_grad():
        theirs = oracle.model(torch.tensor([ids])).logits[0, -len(FORCED) :].numpy()
    ours = np.array(model._forced(QUESTION, [], {}, FORCED))
    return relative_error(ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_todays_layout_and_the_published_one(kind, saved, tmp_path):
    path = copy(saved(kind), tmp_path / kind) / "config.json"
    first = {"num_local_experts": ..., "num_experts": 6} if kind == MIXTURE else {}
    edit_json(path, rope_parameters=..., rope_theta=300.0, rope_scaling=None, layer_types=..., **first)
    for checkpoint in (saved(kind), path.parent):
        assert_same_model(
            foveal.load(checkpoint, precision="f32"), oracle_of(saved(kind)), QUESTION, tokens=4
        )


@needs_kernels
@pytest.mark.parametrize(
    ("kind", "part", "value"),
    [(DENSE, ("q_norm.weight", "k_norm.weight"), 1), (MIXTURE, "mlp.gate.weight", 0)],
)
def test_int8_is_close_unless_a_part_is_removed(kind, part, value, saved, tmp_path):
    def remove(tensors):
        assert [tensors[name].fill_(value) for name in tensors if name.endswith(part)]

    edit_tensors(without := copy(saved(kind), tmp_path / kind), remove)
    whole, broken = (
        error(foveal.load(each, precision="int8"), saved(kind)) for each in (saved(kind), without)
    )
    assert whole < INT8_LIMIT < broken / 1.5


@pytest.mark.proof
@pytest.mark.parametrize("kind", KINDS)
def test_lora_verify_and_the_other_targets(kind, saved, tmp_path, monkeypatch):
    assert verify(saved(kind), precision="f32").first_difference is None
    oracle = train(saved(kind), tmp_path / "lora", target_modules=["q_proj", "v_proj", "o_proj"])
    assert_same_model(foveal.load(tmp_path / "lora", precision="f32"), oracle, QUESTION, tokens=3)
    buckets = {"context_buckets": [128], "prefill_chunk": 32, "batch_sizes": [1]}
    static = foveal.export(saved(kind), tmp_path / "static", target="static", precision="f32", **buckets)
    assert error(foveal.load(static), saved(kind)) < 1e-4
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    cuda = foveal.export(saved(kind), tmp_path / "cuda", target="cuda", precision="f16")
    assert error(foveal.load(cuda), saved(kind)) < 0.01


@pytest.mark.proof
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": DENSE, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True},
        {"model_type": MIXTURE, "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    ],
    ids=["0.6B", "30B-A3B"],
)
def test_real_sizes_take_the_tensors_that_transformers_has(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    sketch(qwen3.read(locate(tmp_path)), tensors := AssumedTensors(), Recipe("int4"))
    assert tensors._taken.keys() == dict(model.named_parameters()).keys()
    assert tensors.parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": DENSE, "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": DENSE, "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"model_type": MIXTURE}, "norm_topk_prob must be true"),
        ({"model_type": MIXTURE, "norm_topk_prob": True, "num_experts": 4}, "more than num_experts, 4"),
    ],
)
def test_settings_of_another_model_are_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(foveal.ModelError, match=message):
        foveal.export(tmp_path, tmp_path / "folder")
