"""A checkpoint that is not what its config says is refused, by name."""

import pytest
import torch
import transformers as hf

import foveal
from foveal.families import qwen2_vl, qwen3_vl
from foveal.families.hyperclovax import config as hyperclovax
from foveal.families.idefics3.config import ProcessorSettings, Settings, VisionSettings
from foveal.families.qwen_tower import config as qwen_tower
from foveal.families.qwen_tower import qwen3_config
from foveal.families.qwen_tower.qwen_config import Qwen2VlTextSettings
from foveal.families.text_settings import LlamaSettings, Qwen2Settings
from tests.support.checkpoints import copy, edit_json, edit_tensors, text_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def checkpoint(llama, tmp_path):
    return copy(llama, tmp_path / "checkpoint")


def refusal(checkpoint, **options):
    with pytest.raises(foveal.ModelError) as caught:
        foveal.export(checkpoint, checkpoint.parent / "out", **options)
    assert [path.name for path in checkpoint.parent.iterdir()] == [checkpoint.name]
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"{UP} is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda tensors: tensors.update(stray=torch.zeros(3)), "stray is left over"),
        (lambda tensors: tensors.update({UP: tensors[UP].T.contiguous()}), f"{UP} has shape [64, 96]"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), f"{UP} is I8"),
        (lambda tensors: tensors[UP].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda tensors: tensors[UP].fill_(1e6), "too large for float16"),
    ],
)
def test_wrong_tensors(change, message, checkpoint):
    edit_tensors(checkpoint, change)
    assert message in refusal(checkpoint, precision="f16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model_type": "mamba"},
            "docs/models.md lists the models that it runs. Their types are: colqwen2, gemma3,",
        ),
        ({"hidden_size": ...}, "has shape [384, 64], but the config needs [384, 4096]"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"rms_norm_eps": None}, "rms_norm_eps is None"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight (and 8 more) is left over"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
    ],
)
def test_wrong_config(change, message, checkpoint):
    edit_json(checkpoint / "config.json", **change)
    assert message in refusal(checkpoint)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_absent(name, checkpoint):
    path = checkpoint / name
    path.write_bytes(path.read_bytes()[:-40])
    assert name in refusal(checkpoint)
    path.unlink()
    assert name in refusal(checkpoint)


def test_a_missing_shard(tmp_path):
    checkpoint = text_checkpoint(tmp_path / "checkpoint", shard="100KB")
    shard = sorted(checkpoint.glob("model-*"))[1]
    shard.unlink()
    assert shard.name in refusal(checkpoint)


def test_a_processor_that_does_not_fit_the_tower(vlm, tmp_path):
    checkpoint = copy(vlm, tmp_path / "checkpoint")
    edit_json(checkpoint / "processor_config.json", image_seq_len=9)
    assert "image_seq_len" in refusal(checkpoint)


def test_a_changed_checkpoint_is_compiled_again(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "home"))
    before = foveal.load(checkpoint).logits("Hello")
    edit_tensors(checkpoint, lambda tensors: tensors["lm_head.weight"].mul_(2))
    assert foveal.load(checkpoint).logits("Hello") == pytest.approx(2 * before, abs=1e-5)
    assert len(list((tmp_path / "home" / "models").iterdir())) == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (LlamaSettings, hf.LlamaConfig),
        (Qwen2Settings, hf.Qwen2Config),
        (VisionSettings, hf.Idefics3VisionConfig),
        (VisionSettings, hf.SmolVLMVisionConfig),
        (Settings, hf.Idefics3Config),
        (Settings, hf.SmolVLMConfig),
        (Qwen2VlTextSettings, hf.Qwen2VLTextConfig),
        (Qwen2VlTextSettings, hf.Qwen2_5_VLTextConfig),
        (qwen2_vl.VisionSettings, hf.Qwen2VLVisionConfig),
        (qwen_tower.WindowedTowerSettings, hf.Qwen2_5_VLVisionConfig),
        (qwen3_vl.VisionSettings, hf.Qwen3VLVisionConfig),
        (qwen3_vl.DenseSettings, hf.Qwen3VLTextConfig),
        (
            qwen3_vl.MixtureSettings,
            lambda: hf.Qwen3VLMoeTextConfig(tie_word_embeddings=False, norm_topk_prob=True),
        ),
        (hyperclovax.DecoderSettings, hf.HyperCLOVAXConfig),
    ],
)
def test_defaults_are_those_of_transformers(ours, theirs):
    reference = theirs()
    defaults = {name: field.default for name, field in ours.model_fields.items() if not field.is_required()}
    only_in_vllm = ("is_causal", "logit_scale")
    stated = {
        name: value for name, value in defaults.items() if value is not None and name not in only_in_vllm
    }
    assert stated == {name: getattr(reference, name, False) for name in stated}
    if hasattr(ours, "default_theta"):
        assert ours.default_theta == reference.rope_parameters["rope_theta"]


@pytest.mark.parametrize("theirs", [hf.Idefics3ImageProcessorPil, hf.SmolVLMImageProcessorPil])
def test_processor_defaults_are_those_of_transformers(theirs):
    assert (
        ProcessorSettings.model_validate(theirs().to_dict()).model_dump() == ProcessorSettings().model_dump()
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (qwen_tower.ImageSettings, hf.Qwen2VLImageProcessorPil),
        (qwen_tower.VideoSettings, hf.Qwen2VLVideoProcessor),
        (qwen3_config.WholeVideoSettings, hf.Qwen3VLVideoProcessor),
    ],
)
def test_qwens_processor_defaults_are_those_of_transformers(ours, theirs):
    stated = ours.model_validate(theirs().to_dict())
    assert stated.sizing() == ours().sizing()
    assert stated.model_dump(exclude={"fps"}) == ours().model_dump(exclude={"fps"})


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("qwen2_vl", "config.json", {"rope_scaling": {"type": "mrope"}}, "must add up to 8"),
        (
            "qwen2_5_vl",
            "config.json",
            {"hidden_size": 128, "head_dim": 16},
            "the vision encoder's output is 64 wide",
        ),
        (
            "qwen2_5_vl",
            "config.json",
            {"num_hidden_layers": 3},
            " model.layers.2.self_attn.q_proj.weight is missing",
        ),
        ("qwen3_vl", "preprocessor_config.json", {"patch_size": 14}, "(14, 2, 2) for its image processor"),
        (
            "hyperclovax_vision_v2",
            "config.json",
            {"architectures": ["HCXVisionForCausalLM"]},
            "does not know",
        ),
    ],
)
def test_wrong_settings_of_a_family(kind, name, change, message, qwen, tmp_path):
    checkpoint = copy(qwen(kind, first_release=True), tmp_path / "checkpoint")
    edit_json(checkpoint / name, **change)
    assert message in refusal(checkpoint)
