"""What config.json leaves out is filled in as transformers' config classes fill it in."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest
import transformers as hf

import foveal
from foveal.checkpoint.source import locate
from foveal.families.registry import family_of
from tests.support.checkpoints import DECODER, copy, edit_json
from tests.support.document_checkpoints import KINDS, document_checkpoint
from tests.support.qwen_checkpoints import FAMILIES

SECTIONS = ("text_config", "vision_config")
# Where these are absent, the tensors decide.
NOT_COMPARED = ("model_type", "tie_word_embeddings", "use_post_norm")


def without_each_key(config):
    for key in sorted(config.keys() - set(NOT_COMPARED)):
        yield key, {name: value for name, value in config.items() if name != key}
        if key in SECTIONS:
            yield f"{key} is null", config | {key: None}
            for inner, section in without_each_key(config[key]):
                yield f"{key}.{inner}", config | {key: section}


def model_of(checkpoint, config):
    """All that the config decides, or why its sizes do not fit together."""
    (checkpoint / "config.json").write_text(json.dumps(config))
    source = locate(checkpoint)
    try:
        blueprint = family_of(source).read(source)
    except foveal.ModelError as error:
        return str(error).rpartition(", but ")[2]
    decoder, vision = blueprint.decoder, blueprint.vision
    scale = decoder.multipliers.attention or decoder.head_size**-0.5
    multipliers = replace(decoder.multipliers, attention=scale)
    decoder = replace(decoder, tied_head=None, post_norms=None, multipliers=multipliers)
    return decoder, vision and (vision.tower, vision.inputs), blueprint.vector_width


def assert_filled_in_alike(checkpoint, config):
    assert not isinstance(model_of(checkpoint, config), str)
    for key, partial in without_each_key(config):
        filled = hf.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(partial)).to_dict()
        assert model_of(checkpoint, partial) == model_of(checkpoint, filled), key


def config_of(checkpoint):
    """Without layer_types, which would tie transformers to the stated number of layers."""
    config = json.loads((checkpoint / "config.json").read_text())
    config.get("text_config", config).pop("layer_types", None)
    return config


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_a_text_model(kind, tmp_path):
    wide = {"hidden_size": 512}  # so that the default number of heads fits too
    assert_filled_in_alike(tmp_path, {"model_type": kind, "norm_topk_prob": True, **DECODER, **wide})


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_smolvlm(kind, vlm, tmp_path):
    config = config_of(vlm) | {"model_type": kind}
    assert_filled_in_alike(copy(vlm, tmp_path / "own"), config)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_on_qwens_tower(kind, qwen, tmp_path):
    assert_filled_in_alike(copy(qwen(kind), tmp_path / "own"), config_of(qwen(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_model_or_mistral3(kind, tmp_path):
    assert_filled_in_alike(checkpoint := document_checkpoint(tmp_path, kind), config_of(checkpoint))


def test_a_config_with_the_decoders_sizes_at_the_top(qwen, tmp_path):
    checkpoint = copy(qwen("qwen2_5_vl", first_release=True), tmp_path / "own")
    assert_filled_in_alike(checkpoint, config_of(checkpoint))


def test_a_towers_sizes_under_their_usual_names(qwen, tmp_path):
    config = config_of(checkpoint := copy(qwen("qwen3_vl"), tmp_path / "own"))
    tower = config["vision_config"]
    tower["num_hidden_layers"], tower["num_attention_heads"] = tower.pop("depth"), tower.pop("num_heads")
    filled = hf.Qwen3VLConfig.from_dict(deepcopy(config)).to_dict()
    assert model_of(checkpoint, config) == model_of(checkpoint, filled)


def test_smolvlm2_2b_leaves_out_its_number_of_heads(vlm, tmp_path):
    checkpoint = copy(vlm, tmp_path / "own")
    text = {"model_type": "llama", "hidden_size": 2048, "head_dim": 64, "num_hidden_layers": 24}
    edit_json(checkpoint / "config.json", model_type="smolvlm", text_config=text)
    decoder, *_ = model_of(checkpoint, config_of(checkpoint))
    assert (decoder.heads, decoder.kv_heads, decoder.head_size) == (32, 32, 64)
