"""Small random Qwen3.5 checkpoints, with sizes and weights that make a mistake in any of its parts show."""

import json
from pathlib import Path

import torch
import transformers as hf

from tests.support.checkpoints import CONTROLS, DECODER, copy, make_tokenizer, randomise
from tests.support.qwen_checkpoints import QWEN_CONTROLS, QWEN_TEMPLATE, write_shards

DENSE, MIXTURE = "qwen3_5", "qwen3_5_moe"
ROPE = {
    "rope_type": "default",
    "rope_theta": 10.0,
    "mrope_section": [3, 3, 2],
    "partial_rotary_factor": 0.25,
}
# The key heads are shared, and keys and values differ in size, so that no mix-up of them fits.
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "eos_token_id": 0,  # <|endoftext|>, as in the published configs
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 48,
}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
}
# With these, the one attention layer counts as much as the others, and rounding is not magnified by each.
_SCALES = {"embed_tokens": 6, "o_proj": 2, "linear_attn.out_proj": 0.5, "down_proj": 0.5}
_TEXT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


def qwen3_5_checkpoint(folder, kind=DENSE, text=None, tied=False):
    """As transformers saves it today. A `kind` that ends in _text is the decoder alone."""
    make_tokenizer(CONTROLS + QWEN_CONTROLS).save_pretrained(folder)
    pads = {"image_token": QWEN_CONTROLS[0], "video_token": QWEN_CONTROLS[1]}
    tokenizer = hf.Qwen3_5Tokenizer.from_pretrained(folder, extra_special_tokens=pads)
    settings = DECODER | HYBRID | {"rope_parameters": dict(ROPE)} | (EXPERTS if "moe" in kind else {})
    settings |= text or {}
    if kind.endswith("_text"):
        config = hf.AutoConfig.for_model(kind, **settings, tie_word_embeddings=tied)
        _randomised(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        tokenizer.chat_template = _TEXT_TEMPLATE
        tokenizer.save_pretrained(folder)
        return Path(folder)

    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in pads.items()}
    config = hf.AutoConfig.for_model(
        kind, text_config=settings, vision_config=dict(TOWER), tie_word_embeddings=tied, **ids
    )
    _randomised(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    size = {"shortest_edge": 4 * 32**2, "longest_edge": 40 * 32**2}
    images = hf.Qwen2VLImageProcessorPil(
        size=dict(size), patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    videos = hf.Qwen3VLVideoProcessor(size=size | {"longest_edge": 200 * 32**2})
    hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=QWEN_TEMPLATE).save_pretrained(folder)
    return Path(folder)


def _randomised(model):
    for name, parameter in randomise(model).named_parameters():
        values = parameter.data
        if name.endswith("A_log"):  # at its usual start most heads forget at once, which hides a lost state
            values -= 3
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            # Attention is sharp and depends mostly on the channels that rotate, so that positions count.
            values.normal_(-0.3, 0.3)[:16] += 1.3
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            values -= 1  # these norms store their gain less one
        values *= next((scale for part, scale in _SCALES.items() if part in name), 1)
    return model


def as_published(checkpoint, folder):
    """The same model as Qwen releases it: stacked experts, a draft head, and the first configs' spellings."""
    folder = copy(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    text, tower = config["text_config"], config["vision_config"]
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    text["rope_parameters"]["mrope_interleaved"] = True
    text.pop("partial_rotary_factor", None)
    tower |= {"model_type": config["model_type"], "deepstack_visual_indexes": []}
    del tower["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()

    processors = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(processors["image_processor"]))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(processors["video_processor"]))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "Qwen2Tokenizer"})
    )

    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint)
    tensors = {name: tensor.contiguous() for name, tensor in model.named_parameters()}
    write_shards(folder, tensors | {"mtp.fc.weight": torch.ones(64, 128)})
    return folder
