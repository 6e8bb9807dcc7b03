"""Small random checkpoints of the families on Qwen's tower, as transformers saves them and as published."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints import CONTROLS, DECODER, copy, edit_json, make_tokenizer, randomise

HYPERCLOVAX = "hyperclovax_vision_v2"
FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", HYPERCLOVAX]

QWEN_CONTROLS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
HYPERCLOVAX_CONTROLS = ["<|IMAGE_PAD|>", "<|VIDEO_PAD|>", "<|mime_start|>", "<|mime_end|>"] + [
    f"<|{kind}_{edge}|>" for kind in ("image", "video") for edge in ("start", "end")
]
# As the later published templates behave: typed parts, a duration to fill in, and thinking unless skipped.
HYPERCLOVAX_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<|image_start|><|IMAGE_PAD|><|image_end|>"
    '{% else %}{"video_duration": <|video_duration|>}<|video_start|><|VIDEO_PAD|><|video_end|>{% endif %}'
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if skip_reasoning %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)

WINDOWED = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 60,  # like the real 3,420, no multiple of 8
    "num_heads": 2,
    "out_hidden_size": 64,
    "window_size": 56,
    "fullatt_block_indexes": [1],
    "tokens_per_second": 2,
}
DEEP = {
    "depth": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 2],
}
CHUNKED = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [2, 3, 3]}}
INTERLEAVED = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [7, 5, 4]},
    "head_dim": 32,
    "num_hidden_layers": 3,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [1]}
MULTIPLIERS = {
    "embedding_multiplier": 1.7,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.8,
    "logits_scaling": 0.6,
    "use_post_norm": False,
}
SIZES = {
    "qwen2_vl": (CHUNKED, {"depth": 2, "embed_dim": 32, "mlp_ratio": 2, "num_heads": 2, "hidden_size": 64}),
    "qwen2_5_vl": (CHUNKED, WINDOWED),
    "qwen3_vl": (INTERLEAVED, DEEP),
    "qwen3_vl_moe": (INTERLEAVED | EXPERTS, DEEP),
    HYPERCLOVAX: (MULTIPLIERS, WINDOWED | {"out_hidden_size": 48}),
}


def qwen_checkpoint(folder, kind, text=None, tower=None, tied=False, seed=0):
    """As transformers saves it today."""
    naver, third = kind == HYPERCLOVAX, kind.startswith("qwen3")
    controls = HYPERCLOVAX_CONTROLS if naver else QWEN_CONTROLS
    make_tokenizer(CONTROLS + controls).save_pretrained(folder)
    pads = {"image_token": controls[0], "video_token": controls[1]}
    tokenizer = (hf.GPT2Tokenizer if naver else hf.Qwen2Tokenizer).from_pretrained(
        folder, extra_special_tokens=pads
    )
    ids = dict(
        zip(["image_token_id", "video_token_id"], tokenizer.convert_tokens_to_ids(controls), strict=False)
    )
    config = hf.AutoConfig.for_model(
        kind,
        text_config=DECODER | SIZES[kind][0] | (text or {}),
        vision_config=SIZES[kind][1] | (tower or {}),
        tie_word_embeddings=tied,
        **ids,
    )
    randomise(hf.AutoModelForImageTextToText.from_config(config), seed).save_pretrained(folder)

    unit = 32 if third else 28
    own = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3} if third else {}
    size = {"shortest_edge": 4 * unit**2, "longest_edge": 40 * unit**2}
    images = hf.Qwen2VLImageProcessorPil(size=dict(size), **own)
    videos = (
        hf.Qwen3VLVideoProcessor(size=size | {"longest_edge": 200 * unit**2})
        if third
        else hf.Qwen2VLVideoProcessor(size=size)
    )
    template = HYPERCLOVAX_TEMPLATE if naver else QWEN_TEMPLATE
    hf.PROCESSOR_MAPPING[type(config)](images, tokenizer, videos, chat_template=template).save_pretrained(
        folder
    )
    return Path(folder)


def published(checkpoint, folder):
    """The same model in the layout of its first release: config, processor files, names and shards."""
    folder = copy(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    kind, text, tower = config["model_type"], config["text_config"], config["vision_config"]
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope.pop("rope_theta")
    del tower["rope_parameters"]
    tower["model_type"] = "qwen2_5_vl" if kind == HYPERCLOVAX else kind
    if kind == HYPERCLOVAX:
        del text["use_post_norm"], config["tie_word_embeddings"]
        config |= {"model_type": "vlm", "architectures": ["HCXVisionV2ForCausalLM"]}
    elif kind.startswith("qwen3"):
        text["rope_scaling"] = rope | {"mrope_interleaved": True}
        if "num_local_experts" in text:
            text["num_experts"] = text.pop("num_local_experts")
    else:
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        tower["in_chans"] = tower.pop("in_channels")
        config = config.pop("text_config") | config
    (folder / "config.json").write_text(json.dumps(config))

    processors = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    images = processors["image_processor"] | {"image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    if kind.startswith("qwen3"):
        (folder / "video_preprocessor_config.json").write_text(json.dumps(processors["video_processor"]))
    else:  # where the two disagree, max_pixels wins
        least, most = images["size"]["shortest_edge"], images["size"]["longest_edge"]
        size = {"shortest_edge": least, "longest_edge": 9 * most} if kind == HYPERCLOVAX else ...
        edit_json(folder / "preprocessor_config.json", min_pixels=least, max_pixels=most, size=size)
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()

    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint)
    tensors = {
        published_name(kind, name): (tensor.mT if ".experts." in name else tensor).contiguous()
        for name, tensor in model.named_parameters()
    }
    if kind == HYPERCLOVAX:
        tensors["model.discrete_vision_model.quantizer.codes"] = torch.zeros(5, dtype=torch.int64)
    write_shards(folder, tensors)
    return folder


def published_name(kind, name):
    """From transformers' name in memory."""
    if kind == HYPERCLOVAX:
        name = name.replace("model.language_model.", "model.language_model.model.")
        return name.replace("model.projector", "model.mm_projector").replace(
            "lm_head", "model.language_model.lm_head"
        )
    if kind.startswith("qwen2"):
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    return name


def write_shards(folder, tensors):
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: tensor for name, tensor in tensors.items() if places[name] == shard}
        save_file(own, folder / shard, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
