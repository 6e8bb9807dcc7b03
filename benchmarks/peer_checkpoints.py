"""Random checkpoints with all that the peers' converters look for."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers

from benchmarks.random_checkpoints import write_checkpoint
from benchmarks.recipes import PLAIN_OR_PARTS, RECIPES, Recipe, Settings

_KNOWN_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MARKS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


def write_for_peers(folder: Path, name: str) -> Path:
    FOR_PEERS[name](folder, RECIPES[name])
    (folder / "qwen.tiktoken").unlink()
    return folder


def _qwen(
    folder: Path, recipe: Recipe, in_full: Callable[[Recipe, Settings], tuple[Settings, Settings]]
) -> None:
    """llama.cpp's converter takes only a tokenizer that it knows."""
    from transformers import AutoTokenizer

    write_checkpoint(folder, recipe, spell=_as_first_published if recipe.model_type == "qwen2_vl" else str)
    tokenizer = AutoTokenizer.from_pretrained(_KNOWN_TOKENIZER)
    marks = dict(zip(_MARKS, (*recipe.pads, "<|vision_start|>", "<|vision_end|>"), strict=True))
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config, processor = in_full(recipe, {"rms_norm_eps": 1e-6, "hidden_act": "silu", **ends})
    config |= {"model_type": recipe.model_type, "torch_dtype": "bfloat16"}
    files = {
        "config.json": config | {key: tokenizer.convert_tokens_to_ids(mark) for key, mark in marks.items()},
        "preprocessor_config.json": processor
        | {"temporal_patch_size": 2, "merge_size": 2, "image_processor_type": "Qwen2VLImageProcessor"},
        "tokenizer_config.json": {"tokenizer_class": "Qwen2TokenizerFast", "eos_token": tokenizer.eos_token},
        "generation_config.json": ends,
    }
    for file, settings in files.items():
        (folder / file).write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(PLAIN_OR_PARTS)


def _qwen2_vl_in_full(recipe: Recipe, text: Settings) -> tuple[Settings, Settings]:
    """The model's config and the processor's, with the settings for which a peer has no default."""
    rope = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    tower = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16, "spatial_merge_size": 2}
    tower |= {"patch_size": 14, "temporal_patch_size": 2} | recipe.tower
    config = {"architectures": ["Qwen2VLForConditionalGeneration"], "vision_config": tower}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    processor = recipe.processor | colours | {"patch_size": 14, "processor_class": "Qwen2VLProcessor"}
    return config | recipe.text | text | rope, processor


def _qwen3_5_in_full(recipe: Recipe, text: Settings) -> tuple[Settings, Settings]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    recurrent = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    text = recipe.text | text | recurrent | {"full_attention_interval": 4, "rope_parameters": rope}
    tower = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "in_channels": 3}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": text,
        "vision_config": recipe.tower | tower | {"num_position_embeddings": 2304},
        "tie_word_embeddings": True,
    }
    return config, recipe.processor | {"processor_class": "Qwen3VLProcessor"}


def _gemma4(folder: Path, recipe: Recipe) -> None:
    """llama.cpp's converter wants a tokenizer of Gemma's kind, with a token for every row of the table."""
    from transformers import Gemma4Config

    write_checkpoint(folder, recipe)
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<|im_start|>", "<|im_end|>", *recipe.pads, *recipe.marks]
    merges = [("▁", "c"), ("▁c", "a"), ("▁ca", "t")]  # the benchmark's long prompts repeat this word
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", *map("".join, merges)]
    pieces += [f"▁word{index}" for index in range(recipe.text["vocab_size"] - len(pieces))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))

    config = Gemma4Config(text_config=dict(recipe.text), vision_config=dict(recipe.tower)).to_dict()
    config["architectures"] = ["Gemma4ForConditionalGeneration"]
    for section in ("text_config", "vision_config"):  # the converter's own transformers cannot read these
        config[section].pop("per_layer_config", None)
    config["text_config"]["global_head_dim"] = 512
    files = {
        "config.json": config,
        "preprocessor_config.json": recipe.processor | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        "tokenizer_config.json": {
            "tokenizer_class": "GemmaTokenizerFast",
            "bos_token": "<bos>",
            "eos_token": "<eos>",
            "additional_special_tokens": controls[4:],  # or else llama.cpp spells them out
        },
        "generation_config.json": {"bos_token_id": 2, "eos_token_id": 1},
    }
    for file, settings in files.items():
        (folder / file).write_text(json.dumps(settings))
    slot = "<|vision_start|><|image_pad|><|vision_end|>"
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}" + PLAIN_OR_PARTS.replace(slot, recipe.pads[0])
    )


FOR_PEERS: dict[str, Callable[[Path, Recipe], None]] = {
    "Qwen2-VL-2B": partial(_qwen, in_full=_qwen2_vl_in_full),
    "Qwen3.5-0.8B": partial(_qwen, in_full=_qwen3_5_in_full),
    "Gemma-4-E2B": _gemma4,
}


def _as_first_published(tensor: str) -> str:
    return tensor.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
