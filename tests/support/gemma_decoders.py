"""Small random Gemma decoders, with sizes and weights that make a mistake in any of their parts show."""

from pathlib import Path

import transformers as hf

from tests.support.checkpoints import CONTROLS, DECODER, TEXT_TEMPLATE, make_tokenizer, randomise

WINDOW = 24
_SLIDING, _FULL = "sliding_attention", "full_attention"
_COMMON = DECODER | {
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "head_dim": 16,
    "sliding_window": WINDOW,
}
_FOURTH = _COMMON | {
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": DECODER["vocab_size"],
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 1e3},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 30.0},
    },
}
_SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
}
_MIXING = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_THIRD = _COMMON | {
    "query_pre_attn_scalar": 6,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    },
}
# "sharing" has the parts of Gemma 4 E2B, and "mixture" those of 26B-A4B.
DECODERS = {
    "third": ("gemma3_text", _THIRD),
    "sharing": ("gemma4_text", _FOURTH | _SHARING),
    "mixture": ("gemma4_text", _FOURTH | _MIXING),
    "everything": ("gemma4_text", _FOURTH | _SHARING | _MIXING | {"attention_bias": True}),
    "unified": ("gemma4_unified_text", _FOURTH | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
}


def gemma_decoder(folder, name, **changes):
    kind, settings = DECODERS[name]
    model = randomise(
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **settings | changes))
    )
    for tensor, values in model.state_dict().items():
        if tensor.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
        elif tensor.endswith("router.scale"):
            values.uniform_(0.1, 2)
        elif tensor.endswith("per_expert_scale"):
            values.uniform_(-2, 2)  # a norm follows, which would hide most of a smaller difference
        elif ".experts." in tensor:
            values.normal_(0, 1.5 * values.shape[-1] ** -0.5)
        elif tensor.endswith("norm.weight") and kind == "gemma3_text":
            values -= 1  # these norms store their gain less one
        elif tensor.endswith(("q_norm.weight", "k_norm.weight")):
            values *= 0.55  # the scores have no scale of their own
        elif tensor.endswith("router.proj.weight"):
            values *= 8
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(CONTROLS)
    tokenizer.chat_template = TEXT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(folder)
