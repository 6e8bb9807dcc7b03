"""Small random Gemma checkpoints that see, with weights that make a mistake in any of their parts show."""

import json
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file
from torchvision.transforms.v2 import functional as torchvision_functions
from transformers.image_utils import SizeDict

from tests.support.checkpoints import copy, randomise
from tests.support.oracle import Oracle, resize_with_pillow, video_inputs
from tests.support.qwen_checkpoints import write_shards

# Gemma 4 with the parts of E2B, of 26B-A4B and of 12B.
SMALL, MIXTURE, UNIFIED, THIRD = KINDS = ("gemma4_small", "gemma4_mixture", "gemma4_unified", "gemma3")
WINDOW = 48  # shorter than a picture's run of tokens

_DECODER = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
}
_FOURTH = {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_TWO_WAY = {
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_DECODERS = {
    SMALL: _FOURTH
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 320},
    MIXTURE: _FOURTH
    | _TWO_WAY
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"hidden_size_per_layer_input": 0},
    UNIFIED: _FOURTH | _TWO_WAY,
    THIRD: {"query_pre_attn_scalar": 4},
}
# As in 26B-A4B, neither a head nor the MLP fills a whole number of the kernels' vectors.
_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_HEADS = {"num_key_value_heads": 2, "head_dim": 20, "position_embedding_size": 200}
_TOWERS = {
    SMALL: _TOWER | _HEADS | {"use_clipped_linears": True},
    MIXTURE: _TOWER | _HEADS | {"standardize": True},
    UNIFIED: {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
    THIRD: _TOWER | {"image_size": 64, "vision_use_head": False},
}
_THIRD_TOKENS = 64
_MARKS = {
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
    },
}
_TURNS = {"gemma3": ("<start_of_turn>", "<end_of_turn>"), "gemma4": ("<|turn>", "<turn|>")}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ 'START' + m.role.replace('assistant', 'model') + '\\n' }}"
    "{% for part in m.content %}{{ part.text | trim if part.type == 'text' else MEDIUM }}{% endfor %}"
    "{{ 'END\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'STARTmodel\\n' }}{% endif %}"
)


def gemma_checkpoint(folder, kind):
    """As transformers saves it today."""
    generation = "gemma3" if kind == THIRD else "gemma4"
    tokenizer, (start, end) = _tokenizer(generation), _TURNS[generation]
    medium = "'<start_of_image>'" if kind == THIRD else "'<|' + part.type + '|>'"
    template = _TEMPLATE.replace("START", start).replace("END", end).replace("MEDIUM", medium)
    suffix = "index" if kind == THIRD else "id"
    ids = {
        f"{name}_{suffix}": tokenizer.convert_tokens_to_ids(token)
        for name, token in _MARKS[generation].items()
        if name != "eoa_token"
    }
    config = hf.AutoConfig.for_model(
        kind if kind in (THIRD, UNIFIED) else "gemma4",
        text_config=_DECODER | _DECODERS[kind],
        vision_config=dict(_TOWERS[kind]),
        **ids | ({"mm_tokens_per_image": _THIRD_TOKENS} if kind == THIRD else {}),
    )
    model = _randomised(hf.AutoModelForImageTextToText.from_config(config), kind)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<eos>", end])
    model.save_pretrained(folder)
    _processor(kind, tokenizer, template).save_pretrained(folder)
    return Path(folder)


def _tokenizer(generation):
    """A token for each byte, and one for two line breaks, which Gemma 3 puts around a picture."""
    controls = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<mask>",
        *_TURNS[generation],
        *_MARKS[generation].values(),
    ]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", "\n\n", "t", "▁t"]
    tokenizer = hf.GemmaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("\n", "\n"), ("▁", "t")],
        extra_special_tokens=_MARKS[generation],
    )
    tokenizer.add_tokens(list(_TURNS[generation]), special_tokens=True)
    return tokenizer


def _processor(kind, tokenizer, template):
    if kind == THIRD:
        images = hf.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
        return hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=_THIRD_TOKENS)
    prefix = "Gemma4Unified" if kind == UNIFIED else "Gemma4"
    return getattr(hf, f"{prefix}Processor")(
        getattr(hf, f"{prefix}AudioFeatureExtractor")(),
        getattr(hf, f"{prefix}ImageProcessor")(patch_size=4, max_soft_tokens=140),
        tokenizer,
        getattr(hf, f"{prefix}VideoProcessor")(patch_size=4, num_frames=5),
        chat_template=template,
    )


def _randomised(model, kind):
    for name, values in randomise(model).state_dict().items():
        in_decoder = "language_model" in name
        if name.endswith(("_min", "_max")):  # each clamp has bounds of its own, which many values reach
            size = 0.8 if "o_proj" in name or "down_proj" in name else 1.6
            values.uniform_(0.6 * size, 1.4 * size).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith("v_proj.linear.weight"):  # so that the value's norm changes the heads unequally
            values[: len(values) // 2] *= 0.3
        elif name.endswith("std_bias"):
            values.normal_(0, 6)
        elif name.endswith("std_scale"):
            values.uniform_(0.2, 2)
        elif name.endswith(("position_embedding_table", "pos_embedding")):
            values.normal_(0, 0.5)
        elif name.endswith(("position_embedding.weight", "patch_embedding.weight")):
            values *= 4  # or Gemma 3's visual tokens are all alike, and it hardly matters which see which
        elif name.endswith("mm_input_projection_weight"):
            values.normal_(0, 0.06)
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and kind != THIRD:
            values *= 0.6 if in_decoder else 0.7  # nothing else keeps the scores small
        elif name.endswith(("router.scale", "per_expert_scale", "layer_scalar")):
            values.uniform_(0.8, 1.2)
        if kind == THIRD and name.endswith("norm.weight") and (in_decoder or "projector" in name):
            values -= 1  # these norms store their gain less one
    return model


def as_published(checkpoint, folder, kind):
    """The same model with the tensor names and the settings' spellings of Google's releases."""
    folder = copy(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    (_as_third_generation if kind == THIRD else _as_fourth_generation)(folder, config, tensors, kind)
    (folder / "config.json").write_text(json.dumps(config))
    write_shards(folder, tensors)
    return folder


def _as_third_generation(folder, config, tensors, kind):
    text = config["text_config"]
    for name in ("rope_parameters", "layer_types", "_sliding_window_pattern", "tie_word_embeddings"):
        text.pop(name, None)
    text["sliding_window_pattern"] = 3
    del config["tie_word_embeddings"]
    for name in list(tensors):
        own = (
            name.removeprefix("model.")
            .replace("vision_model.", "")
            .replace("language_model.model.", "language_model.")
        )
        old = own.replace("vision_tower.", "vision_tower.vision_model.").replace(
            "language_model.", "language_model.model."
        )
        tensors[old] = tensors.pop(name)
    processors = json.loads((folder / "processor_config.json").read_text())
    images = processors.pop("image_processor") | {"do_pan_and_scan": None, "do_convert_rgb": None}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processors))
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()


def _as_fourth_generation(folder, config, tensors, kind):
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= _DECODERS[kind]
    if kind != UNIFIED:
        config["vision_config"]["rope_parameters"]["rope_type"] = "default"
        tensors["model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_min"] = torch.tensor(-3.0)
    tensors["model.embed_audio.embedding_projection.weight"] = torch.ones(64, 8)
    if kind == SMALL:  # the layers that share a KV cache have projections for one, which nothing reads
        for name in list(tensors):
            if "language_model.layers.0.self_attn" in name and name.split(".")[-2][0] in "kv":
                tensors[name.replace(".0.", ".2.")] = tensors[name].clone()


class GemmaOracle(Oracle):
    """It samples frames as the checkpoint says, and gives the 12B model the masks that its authors use.

    transformers makes those when it generates with a static cache. Otherwise it lets that model's visual
    tokens see each other in the full layers too.
    """

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        if self.model.config.model_type == UNIFIED:
            self.model.model.register_forward_pre_hook(self._with_masks, with_kwargs=True)

    def _with_masks(self, _, arguments, named):
        if (kinds := named.get("mm_token_type_ids")) is not None:
            shape = torch.empty(*kinds.shape, 1)
            named["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, shape, None, named.get("cache"), None, kinds
            )
        return arguments, named

    def inputs(self, messages, **options):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        parts = [part for message in messages for part in message["content"]]
        options["images"] = [part["image"] for part in parts if part["type"] == "image"] or None
        if videos := [part["video"] for part in parts if part["type"] == "video"]:
            options |= video_inputs(videos)
        with mock.patch.object(torchvision_functions, "resize", _resize_with_pillow):
            inputs = self.processor(text=text, add_special_tokens=False, return_tensors="pt", **options)
        inputs.pop("video_metadata", None)
        return inputs

    @torch.no_grad()
    def features(self, inputs):
        """The visual tokens of a prompt's pictures, or else those of its videos."""
        wanted = ("pixel_values", "image_position_ids")
        if "pixel_values" in inputs:
            output = self.model.model.get_image_features(*(inputs[each] for each in wanted if each in inputs))
        else:
            output = self.model.model.get_image_features(
                inputs["pixel_values_videos"], inputs["video_position_ids"]
            )
        return torch.cat(list(output.pooler_output)).numpy()


def _resize_with_pillow(image, size, interpolation, antialias):
    return resize_with_pillow(None, image, SizeDict(height=size[0], width=size[1]), interpolation)
