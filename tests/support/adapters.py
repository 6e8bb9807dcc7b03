"""LoRA adapters with random values, written by PEFT."""

import peft
import torch

from tests.support.oracle import Oracle

ATTENTION = ["q_proj", "v_proj"]


ADAPTERS = {
    "every linear layer": {"target_modules": "all-linear"},
    "rank stabilised": {"target_modules": ATTENTION, "use_rslora": True},
    "patterns": {
        "target_modules": ATTENTION,
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"1.self_attn.q_proj": 30},
    },
    "dora": {"target_modules": [*ATTENTION, "qkv"], "use_dora": True},
    "biases": {"target_modules": ATTENTION, "bias": "all"},
    "a bias in B": {"target_modules": ATTENTION, "lora_bias": True},
    "table and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "convolution": {"target_modules": ["patch_embed.proj"]},
    "whole modules": {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "merger"]},
}


def train(base, folder, **settings):
    """An adapter with random values. Gives the oracle that holds it."""
    oracle = Oracle(base)
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(oracle.model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    wrapped.eval().save_pretrained(folder)
    return oracle
