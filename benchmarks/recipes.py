"""The sizes and settings of published models, for checkpoints with random weights."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

Settings = dict[str, Any]

PLAIN_OR_PARTS = (
    "{% for turn in messages %}<|im_start|>{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


@dataclass(frozen=True)
class Recipe:
    model_type: str
    text: Settings
    tower: Settings
    processor: Settings = field(default_factory=lambda: {"min_pixels": 3136, "max_pixels": 12_845_056})
    pads: tuple[str, str] = ("<|image_pad|>", "<|video_pad|>")
    marks: tuple[str, ...] = ()  # further tokens that the family writes around a medium
    slots: tuple[str, str] | None = None  # all that the template writes for each kind, if not Qwen's form
    flat: bool = False  # the config has no levels, as in the families that ship as remote code
    pickled: bool = False
    frames: int | None = None  # of a video to ask about, in place of a picture
    layers: int | None = None  # fewer than the model's, where all of them would not fit in 24 GB
    more: Settings = field(default_factory=dict)  # for the top level of the config
    files: dict[str, str] = field(default_factory=dict)  # that are added, or that replace the usual ones

    def config(self, layers: int | None) -> Settings:
        text = self.text | {"num_hidden_layers": layers or self.layers or self.text["num_hidden_layers"]}
        if "layer_types" in text and layers:  # a shorter decoder has no caches to share
            text |= {"layer_types": text["layer_types"][:layers], "num_kv_shared_layers": 0}
        parts = text | self.tower if self.flat else {"text_config": text, "vision_config": self.tower}
        return {"model_type": self.model_type, **parts, **self.more}


def _decoder(layers: int, width: int, mlp: int, heads: int, kv_heads: int, **more: Any) -> Settings:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        **more,
    }


_THIRD = {
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
}
_PIXTRAL_TOWER = {"model_type": "pixtral", "patch_size": 14, "hidden_act": "silu"}
_PIXTRAL_IMAGES = {"patch_size": 14, "size": {"longest_edge": 1540}}
_MISTRAL = {"vocab_size": 131_072, "rms_norm_eps": 1e-5, "sliding_window": None}
_GEMMA_4: Settings = {
    "processor": {"max_soft_tokens": 280},
    "pads": ("<|image|>", "<|video|>"),
    "slots": ("<|image|>", "<|video|>"),
    "marks": ("<|image>", "<image|>"),
}
_GEMMA_HEADS = {"head_dim": 256, "vocab_size": 262_144, "final_logit_softcapping": 30.0}
RECIPES = {
    "Qwen2-VL-2B": Recipe(
        "qwen2_vl", _decoder(28, 1536, 8960, 12, 2, tie_word_embeddings=True), {"hidden_size": 1536}
    ),
    "Qwen2.5-VL-3B": Recipe(
        "qwen2_5_vl",
        _decoder(36, 2048, 11_008, 16, 2, tie_word_embeddings=True),
        {"hidden_size": 1280, "out_hidden_size": 2048},
    ),
    "Qwen3-VL-2B": Recipe(
        "qwen3_vl",
        _decoder(28, 2048, 6144, 16, 8, tie_word_embeddings=True),
        {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "out_hidden_size": 2048,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        _THIRD,
    ),
    "Qwen3-VL-30B-A3B": Recipe(
        "qwen3_vl_moe",
        _decoder(48, 2048, 6144, 32, 4, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        {"out_hidden_size": 2048},
        _THIRD,
        layers=12,
    ),
    "Qwen3.5-0.8B": Recipe(
        "qwen3_5",
        _decoder(24, 1024, 3584, 8, 2, head_dim=256, vocab_size=248_320, tie_word_embeddings=True)
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
        {
            "depth": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": 1024,
        },
        _THIRD,
    ),
    "Gemma-4-E2B": Recipe(
        "gemma4",
        _decoder(35, 1536, 6144, 8, 1, **_GEMMA_HEADS, num_kv_shared_layers=20, use_double_wide_mlp=True)
        | {"layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7},
        {"use_clipped_linears": True},
        **_GEMMA_4,
    ),
    "Gemma-4-26B-A4B": Recipe(
        "gemma4",
        _decoder(30, 2816, 2112, 16, 8, **_GEMMA_HEADS, sliding_window=1024, hidden_size_per_layer_input=0)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "standardize": True}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72},
        layers=6,
        **_GEMMA_4,
    ),
    "Gemma-3-4B": Recipe(
        "gemma3",
        _decoder(34, 2560, 10_240, 8, 4, head_dim=256, vocab_size=262_208, sliding_window=1024),
        {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
        | {"image_size": 896, "patch_size": 14},
        {"size": {"height": 896, "width": 896}},
        pads=("<image_soft_token>",) * 2,
        slots=("<start_of_image>",) * 2,
        marks=("<start_of_image>", "<end_of_image>"),
    ),
    "HyperCLOVAX-32B": Recipe(
        "hyperclovax_vision_v2",
        _decoder(72, 5120, 24_192, 40, 8, vocab_size=128_256, use_post_norm=False),
        {"hidden_size": 1280, "intermediate_size": 3456, "out_hidden_size": 5120},
        pads=("<|IMAGE_PAD|>", "<|VIDEO_PAD|>"),
        layers=18,
    ),
    "GLM-OCR": Recipe(
        "glm_ocr",
        _decoder(16, 1536, 4608, 16, 8, vocab_size=59_392, rope_parameters={"mrope_section": [16, 24, 24]}),
        {},
        {"size": {"shortest_edge": 12_544, "longest_edge": 9_633_792}},
        pads=("<|image|>", "<|video|>"),
    ),
    "LightOnOCR-2-1B": Recipe(
        "lighton_ocr",
        _decoder(28, 1024, 3072, 16, 8, model_type="qwen3", tie_word_embeddings=True),
        _PIXTRAL_TOWER,
        _PIXTRAL_IMAGES,
    ),
    "Ministral-3-3B": Recipe(
        "mistral3",
        _decoder(26, 3072, 9216, 32, 8, model_type="ministral3", tie_word_embeddings=True, **_MISTRAL),
        _PIXTRAL_TOWER,
        _PIXTRAL_IMAGES,
        pads=("[IMG]", "[IMG_BREAK]"),
    ),
    "Mistral-Small-3.1-24B": Recipe(
        "mistral3",
        _decoder(40, 5120, 32_768, 32, 8, model_type="mistral", rope_theta=1e9, **_MISTRAL),
        _PIXTRAL_TOWER,
        _PIXTRAL_IMAGES,
        pads=("[IMG]", "[IMG_BREAK]"),
        layers=14,
    ),
    "VideoChat-Flash-7B": Recipe(
        "videochat_flash_qwen",
        _decoder(28, 3584, 18_944, 28, 4, vocab_size=152_064),
        {"mm_vision_tower": "internvideo2"},
        flat=True,
        frames=16,
    ),
    "VideoChat-Flash-2B": Recipe(
        "videochat_flash_qwen",
        _decoder(28, 1536, 8960, 12, 2, tie_word_embeddings=True),
        {"mm_vision_tower": "umt-hd-large"},
        flat=True,
        frames=16,
    ),
    "Qwen-VL": Recipe(
        "qwen",
        _decoder(32, 4096, 22_016, 32, 32, seq_length=2048, max_position_embeddings=8192),
        {
            "visual": {
                "image_size": 448,
                "patch_size": 14,
                "width": 1664,
                "layers": 48,
                "heads": 16,
                "mlp_ratio": 4.9231,
                "output_dim": 4096,
                "image_start_id": 470,  # with a token for each byte
            }
        },
        flat=True,
        pickled=True,
    ),
}
# These give vectors, and write no answers.
RETRIEVERS = {
    "ColQwen3-2B": replace(RECIPES["Qwen3-VL-2B"], more={"architectures": ["ColQwen3"]}),
    "ColQwen3.5-0.8B": replace(
        RECIPES["Qwen3.5-0.8B"],
        more={"architectures": ["ColQwen3_5"], "retrieval_attention_contract": "causal"},
    ),
    "Qwen3-VL-Embedding-2B": replace(
        RECIPES["Qwen3-VL-2B"],
        files={
            "modules.json": json.dumps([{"type": "Transformer"}, {"type": "Pooling"}]),
            "1_Pooling/config.json": json.dumps({"pooling_mode": "lasttoken"}),
            "chat_template.jinja": "{# Represent the user's input. #}"
            + PLAIN_OR_PARTS.replace("<|image_pad|>", "<|{{ part.type }}_pad|>"),
        },
    ),
}
