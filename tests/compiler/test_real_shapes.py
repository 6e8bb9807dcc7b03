"""Each real config builds its full-size graphs, and every tensor that transformers has finds its place."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers as hf
import yaml

from benchmarks.recipes import RECIPES
from foveal.checkpoint.shards import list_tensors
from foveal.checkpoint.source import locate
from foveal.checkpoint.tensors import Tensors
from foveal.compiler.graphs import sketch
from foveal.compiler.recipe import Recipe
from foveal.families.registry import family_of
from foveal.media.pictures import Picture
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import edit_json
from tests.support.embedding_checkpoints import write_settings
from tests.support.helpers import PUBLISHED, needs_published
from tests.support.qwen_checkpoints import HYPERCLOVAX, published_name
from tests.support.remote_checkpoints import UMT, UMT_HD, VIDEOCHAT_CONFIG, qwen_vl_shapes, videochat_shapes

SEVEN_B = {
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
THIRTY_TWO_B = {
    "model_type": "hyperclovax",
    "hidden_size": 5120,
    "num_hidden_layers": 72,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 24192,
    "vocab_size": 128256,
    "use_post_norm": False,
}


def hollow(folder, config, processor, transposed_experts=True):
    """A checkpoint with the real tensors' names and shapes, in a sparse file that takes no room."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder))
    shapes = {
        published_name(config["model_type"], name): (
            tensor.mT if transposed_experts and ".experts." in name else tensor
        ).shape
        for name, tensor in model.named_parameters()
    }
    return write_hollow(folder, shapes)


def write_hollow(folder, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end // 2


def assert_accounted_for(folder, parameters, hico=None):
    checkpoint = locate(folder)
    blueprint = Recipe("int4", hico=hico).applied_to(family_of(checkpoint).read(checkpoint))
    tensors = Tensors(checkpoint.shards(), blueprint.naming, checkpoint.adapter())
    sizes = sketch(blueprint, tensors, Recipe("int4")).files
    assert tensors.parameters == parameters
    decoder = blueprint.decoder
    tied_copy = decoder.vocabulary * decoder.width if decoder.tied_head and not blueprint.retrieval else 0
    assert 0.6 < sum(sizes.values()) / (parameters + tied_copy) < 1.1
    return blueprint


@needs_published
@pytest.mark.parametrize("size", ["2B", "4B", "8B", "32B", "30B-A3B", "235B-A22B"])
def test_qwen3_vl(size, tmp_path):
    config = json.loads((PUBLISHED / f"Qwen3-VL-{size}-Instruct" / "config.json").read_text())
    assert_accounted_for(tmp_path, hollow(tmp_path, config, {"patch_size": 16}))


@needs_published
@pytest.mark.parametrize(
    ("size", "state_mib"),
    [
        ("3.5-0.8B", 19.3),
        ("3.5-9B", 50.3),
        ("3.5-27B", 149.6),
        ("3.5-35B-A3B", 62.8),
        ("3.5-122B-A10B", 149.1),
        ("3.5-397B-A17B", 186.3),
        ("3.6-27B-NVFP4", 149.6),
    ],
)
def test_qwen3_5(size, state_mib, tmp_path):
    config = json.loads((PUBLISHED / f"Qwen{size}" / "config.json").read_text())
    config.pop("quantization_config", None)  # without it, this describes the model that was quantised
    processor = json.loads((PUBLISHED / "Qwen3.5-0.8B" / "preprocessor_config.json").read_text())
    blueprint = assert_accounted_for(tmp_path, hollow(tmp_path, config, processor, transposed_experts=False))
    assert blueprint.shape.recurrent_values * 4 / 2**20 == pytest.approx(state_mib, abs=0.06)


@pytest.mark.parametrize(
    ("kind", "tower"), [("qwen2_vl", {}), ("qwen2_5_vl", {"hidden_size": 1280, "tokens_per_second": 2})]
)
def test_qwen2_vl_7b(kind, tower, tmp_path):
    config = SEVEN_B | {"model_type": kind, "vision_config": tower}
    assert_accounted_for(tmp_path, hollow(tmp_path, config, {"min_pixels": 3136, "max_pixels": 12845056}))


@needs_published
def test_hyperclovax_32b(tmp_path):
    files = PUBLISHED / "HyperCLOVAX-SEED-Think-32B"
    tower = yaml.safe_load((files / "32b_cont_config.yaml").read_text())
    config = {
        "model_type": HYPERCLOVAX,
        "text_config": THIRTY_TWO_B,
        "vision_config": tower,
        "tie_word_embeddings": False,
    }
    parameters = hollow(tmp_path, config, json.loads((files / "preprocessor_config.json").read_text()))
    assert parameters == 32_598_348_800 + 715_061_504  # by the published files' headers
    assert_accounted_for(tmp_path, parameters)


@needs_published
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gemma-3-4b-it", 256),
        ("gemma-4-E2B-it", 266),
        ("gemma-4-26B-A4B", 266),
        ("Gemma-4-31B-IT-NVFP4", 266),
    ],
)
def test_gemma(name, tokens, tmp_path):
    config = json.loads((PUBLISHED / name / "config.json").read_text())
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    for path in (PUBLISHED / (name if "gemma-3" in name else "gemma-4-E2B-it")).glob(
        "*processor_config.json"
    ):
        shutil.copyfile(path, tmp_path / path.name)
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    shapes = {key: each.shape for key, each in model.state_dict().items() if key != "lm_head.weight"}
    of_audio = sum(math.prod(shape) for key, shape in shapes.items() if "audio" in key)
    blueprint = assert_accounted_for(tmp_path, write_hollow(tmp_path, shapes) - of_audio)
    assert blueprint.vision.inputs.lay_out_picture(Picture((640, 480), b"", None), Framing()).tokens == tokens


@needs_published
def test_qwen_vl_chat(tmp_path):
    files = PUBLISHED / "Qwen-VL-Chat"
    for name in ("config.json", "generation_config.json"):
        shutil.copyfile(files / name, tmp_path / name)
    shapes = qwen_vl_shapes(json.loads((files / "config.json").read_text()))
    index = json.loads((files / "pytorch_model.bin.index.json").read_text())
    assert shapes.keys() == index["weight_map"].keys()
    write_hollow(tmp_path, shapes)
    assert_accounted_for(tmp_path, index["metadata"]["total_size"] // 2)


@pytest.mark.parametrize("hico", [False, True])
def test_videochat_flash_7b(hico, tmp_path):
    tower = {"mm_hidden_size": 1408, "mm_vision_select_layer": -2}
    config = VIDEOCHAT_CONFIG | SEVEN_B | tower | {"rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = videochat_shapes(config)
    assert_accounted_for(tmp_path, write_hollow(tmp_path, shapes), hico)


TWO_B = {
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "intermediate_size": 8960,
    "vocab_size": 151_936,
}


@pytest.mark.parametrize(("settings", "hico"), [(UMT, False), (UMT_HD | TWO_B, True)], ids=["7B", "2B"])
def test_videochat_flash_with_umt(settings, hico, tmp_path):
    tower = {"mm_hidden_size": 1024, "mm_vision_select_layer": -2}
    config = VIDEOCHAT_CONFIG | SEVEN_B | settings | tower | {"rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_accounted_for(tmp_path, write_hollow(tmp_path, videochat_shapes(config)), hico)


@needs_published
@pytest.mark.parametrize(
    ("backbone", "projection", "width"),
    [
        ("Qwen3-VL-4B-Instruct", "ColQwen3", 320),
        ("Qwen3.5-0.8B", "ColQwen3_5", 128),
        ("Qwen3-VL-2B-Instruct", None, 2048),
        ("Qwen3-VL-8B-Instruct", None, 4096),
    ],
)
def test_the_retrievers_on_qwen3(backbone, projection, width, tmp_path):
    config = json.loads((PUBLISHED / backbone / "config.json").read_text())
    hollow(tmp_path, config, {"patch_size": 16})
    listed = list_tensors([tmp_path / "model.safetensors"])
    shapes = {each.name: each.shape for each in listed if not each.name.startswith("lm_head")}
    if projection:
        edit_json(tmp_path / "config.json", architectures=[projection], retrieval_attention_contract="causal")
        hidden = config["text_config"]["hidden_size"]
        shapes |= {"custom_text_proj.weight": (width, hidden), "custom_text_proj.bias": (width,)}
    else:
        write_settings(tmp_path)
    assert assert_accounted_for(tmp_path, write_hollow(tmp_path, shapes)).vector_width == width


@needs_published
def test_colqwen2s_adapter(tmp_path):
    (base := tmp_path / "base").mkdir()
    sizes = {
        "hidden_size": 1536,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "intermediate_size": 8960,
    }
    config = SEVEN_B | sizes | {"model_type": "qwen2_vl", "vision_config": {"hidden_size": 1536}}
    config |= {"vocab_size": 151936, "tie_word_embeddings": True}
    hollow(base, config, {"min_pixels": 3136, "max_pixels": 12845056})
    shapes = {each.name: each.shape for each in list_tensors([base / "model.safetensors"])}
    shapes |= {"custom_text_proj.weight": (128, 1536), "custom_text_proj.bias": (128,)}
    parameters = write_hollow(base, shapes)

    adapter = shutil.copytree(
        PUBLISHED / "colqwen2-v1.0", tmp_path / "adapter", copy_function=shutil.copyfile
    )
    adapter.chmod(0o755)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    pattern, factors = json.loads((adapter / "adapter_config.json").read_text())["target_modules"], {}
    for name, shape in shapes.items():
        if name.endswith(".weight") and re.fullmatch(pattern, module := name.removesuffix(".weight")):
            factors[f"base_model.model.{module}.lora_A.weight"] = (32, shape[1])
            factors[f"base_model.model.{module}.lora_B.weight"] = (shape[0], 32)
    assert len(factors) == 394
    write_hollow(adapter, factors)
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    blueprint = assert_accounted_for(adapter, parameters)
    a4 = Picture((1240, 1754), b"", None)
    assert blueprint.vision.inputs.lay_out_picture(a4, Framing()).tokens == 736


@needs_published
def test_glm_ocr(tmp_path):
    files = (
        json.loads((PUBLISHED / "GLM-OCR" / f"{name}.json").read_text())
        for name in ("config", "preprocessor_config")
    )
    blueprint = assert_accounted_for(tmp_path, hollow(tmp_path, *files))
    assert blueprint.vision.inputs.lay_out_picture(Picture((2688, 1792), b"", None), Framing()).tokens == 6144


@pytest.mark.parametrize("name", ["LightOnOCR-2-1B", "Ministral-3-3B", "Mistral-Small-3.1-24B"])
def test_pixtrals_tower(name, tmp_path):
    recipe = RECIPES[name]
    config = recipe.config(recipe.text["num_hidden_layers"]) | {"tie_word_embeddings": "Small" not in name}
    blueprint = assert_accounted_for(tmp_path, hollow(tmp_path, config, recipe.processor))
    assert (
        blueprint.vision.inputs.lay_out_picture(Picture((3000, 3000), b"", None), Framing()).tokens == 55**2
    )
