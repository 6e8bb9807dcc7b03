"""Small random checkpoints of the families that ship as remote code, in their published layouts."""

import base64
import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints import CONTROLS, DECODER, TEXT_TEMPLATE, copy, edit_json, make_tokenizer
from tests.support.qwen_checkpoints import FAMILIES

VIDEOCHAT, QWEN_VL = "videochat_flash", "qwen_vl"
TOWER = "model.vision_tower.vision_tower"
VIDEOCHAT_CONFIG = DECODER | {
    "model_type": "videochat_flash_qwen",
    "architectures": ["VideoChatFlashQwenForCausalLM"],
    "num_hidden_layers": 4,
    "max_position_embeddings": 16384,
    "rope_theta": 300.0,
    "rope_scaling": None,
    "eos_token_id": 0,  # so the family must add <|im_end|>
    "tie_word_embeddings": False,
    "mm_vision_tower": "internvideo2",
    "mm_hidden_size": 352,
    "mm_vision_select_layer": -39,
    "mm_projector_type": "tome16_mlp_hd64",
    "mm_local_num_frames": 4,
    "mm_pos_num_frames": 8,
    "vision_encode_type": "video_image",
    "mm_patch_merge_type": "spatial_nopad",
    "mm_newline_position": "nothing",
    "frame_aspect_ratio": "square",
    "image_aspect_ratio": "anyres_nopad",
    "image_grid_pinpoints": "(1x1),...,(6x6)",
    "mm_llm_compress": False,
}
# As the checkpoints with UMT state it. The 2B, at 448 pixels, also has a tied head.
UMT = {"mm_vision_tower": "umt-large", "mm_hidden_size": 128, "mm_vision_select_layer": -23}
UMT_HD = UMT | {
    "mm_vision_tower": "umt-hd-large",
    "tie_word_embeddings": True,
    "image_grid_pinpoints": [[448 * columns, 448 * rows] for columns in range(1, 7) for rows in range(1, 7)],
}
MERGED = [b"\n\n", b"Pi", b"ct", b"Pict", b"is", b" is", b" t", b"hi", b"us", b"er", b"user", b"ss", b"><"]
RANKS = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *MERGED])}
QWEN_VL_CONFIG = {
    "model_type": "qwen",
    "architectures": ["QWenLMHeadModel"],
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "kv_channels": 64,
    "layer_norm_epsilon": 1e-3,
    "seq_length": 384,
    "max_position_embeddings": 2048,
    "rotary_emb_base": 300,
    "rotary_pct": 1.0,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
    "no_bias": True,
    "tie_word_embeddings": False,
    "visual": {
        "image_size": 448,
        "patch_size": 14,
        "width": 32,
        "layers": 2,
        "heads": 2,
        "mlp_ratio": 4.9231,
        "output_dim": 256,
        "image_start_id": len(RANKS) + 214,
    },
}


def affine(name, outputs, *inputs):
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def videochat_shapes(config):
    width, text = config["mm_hidden_size"], config["hidden_size"]
    with torch.device("meta"):
        shapes = {name: tuple(each.shape) for name, each in qwen2_decoder(config).named_parameters()}
    shapes |= (umt_shapes if "umt" in config["mm_vision_tower"] else internvideo2_shapes)(config, width)
    return (
        shapes
        | affine("model.mm_projector.mlp.0", text, width)
        | affine("model.mm_projector.mlp.2", text, text)
    )


def umt_shapes(config, width):
    tower = f"{TOWER}.encoder"
    shapes = affine(f"{tower}.patch_embed.proj", width, 3, 1, 16, 16)
    for index in range(25 + config["mm_vision_select_layer"]):
        block = f"{tower}.blocks.{index}"
        shapes |= affine(f"{block}.norm1", width) | affine(f"{block}.norm2", width)
        shapes[f"{block}.attn.qkv.weight"] = (3 * width, width)
        shapes |= {f"{block}.attn.{part}_bias": (width,) for part in "qv"}
        shapes |= affine(f"{block}.attn.proj", width, width)
        shapes |= affine(f"{block}.mlp.fc1", 4 * width, width) | affine(f"{block}.mlp.fc2", width, 4 * width)
    return shapes | affine(f"{tower}.vision_layernorm", width)


def internvideo2_shapes(config, width):
    shapes = affine(f"{TOWER}.patch_embed.proj", width, 3, 1, 14, 14)
    for name, rows in (("cls_token", 1), ("pos_embed", 1025), ("img_pos_embed", 257)):
        shapes[f"{TOWER}.{name}"] = (1, rows, width)
    for index in range(41 + config["mm_vision_select_layer"]):
        block = f"{TOWER}.blocks.{index}"
        for name in ("norm1", "norm2", "attn.q_norm", "attn.k_norm", "ls1", "ls2"):
            shapes[f"{block}.{name}.weight"] = (width,)
        shapes[f"{block}.attn.qkv.weight"] = (3 * width, width)
        shapes |= affine(f"{block}.attn.proj", width, width)
        shapes |= affine(f"{block}.mlp.fc1", width * 48 // 11, width)
        shapes |= affine(f"{block}.mlp.fc2", width, width * 48 // 11)
    return shapes


def qwen2_decoder(config):
    own = {key: value for key, value in config.items() if key not in ("model_type", "architectures")}
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**own, attn_implementation="eager")).eval()


def qwen_vl_shapes(config):
    text, inner, visual = config["hidden_size"], config["intermediate_size"] // 2, config["visual"]
    width, mlp, tower = visual["width"], int(visual["width"] * visual["mlp_ratio"]), "transformer.visual"
    shapes = {f"{name}.weight": (config["vocab_size"], text) for name in ("transformer.wte", "lm_head")}
    shapes["transformer.ln_f.weight"] = (text,)
    for index in range(config["num_hidden_layers"]):
        own = {"ln_1": (text,), "ln_2": (text,), "attn.c_proj": (text, text), "mlp.c_proj": (text, inner)}
        own |= {"mlp.w1": (inner, text), "mlp.w2": (inner, text)}
        shapes |= {f"transformer.h.{index}.{name}.weight": shape for name, shape in own.items()}
        shapes |= affine(f"transformer.h.{index}.attn.c_attn", 3 * text, text)
    for index in range(visual["layers"]):
        block = f"{tower}.transformer.resblocks.{index}"
        shapes |= affine(f"{block}.ln_1", width) | affine(f"{block}.ln_2", width)
        shapes |= affine(f"{block}.attn.in_proj", 3 * width, width) | affine(
            f"{block}.attn.out_proj", width, width
        )
        shapes |= affine(f"{block}.mlp.c_fc", mlp, width) | affine(f"{block}.mlp.c_proj", width, mlp)
    own = {
        "conv1.weight": (width, 3, 14, 14),
        "positional_embedding": (256, width),
        "proj": (text, text),
        "attn_pool.query": (256, text),
        "attn_pool.pos_embed": (256, text),
        "attn_pool.kv_proj.weight": (text, width),
        "attn_pool.attn.in_proj_weight": (3 * text, text),
        "attn_pool.attn.in_proj_bias": (3 * text,),
        **affine("attn_pool.attn.out_proj", text, text),
        **affine("attn_pool.ln_q", text) | affine("attn_pool.ln_kv", text),
        **affine("ln_pre", width) | affine("ln_post", text),
    }
    return shapes | {f"{tower}.{name}": shape for name, shape in own.items()}


def random_tensors(shapes, seed):
    """In bfloat16, as published. Position tables are as large as what they are added to."""
    torch.manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape)
        if len(shape) == 1:
            values = 0.2 * values + name.endswith("weight")
        elif "weight" in name or name.endswith("proj"):
            values *= 1.5 * values[0].numel() ** -0.5
        tensors[name] = values.bfloat16()
    return tensors


def videochat_checkpoint(folder, seed=0, **settings):
    config = VIDEOCHAT_CONFIG | settings
    make_tokenizer(CONTROLS).save_pretrained(folder)
    tokenizer = hf.Qwen2Tokenizer.from_pretrained(folder, extra_special_tokens=["<image>"])
    tokenizer.chat_template = TEXT_TEMPLATE  # which the authors do not use
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(videochat_shapes(config), seed), folder / "model.safetensors")
    return Path(folder)


def qwen_vl_checkpoint(folder, chat_format="chatml", ranks=RANKS, seed=0, **settings):
    config = QWEN_VL_CONFIG | settings
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    generation = {
        "chat_format": chat_format,
        "do_sample": True,
        "top_p": 0.3,
        "top_k": 0,
        "eos_token_id": len(ranks),
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "QWenTokenizer"}))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "qwen.tiktoken").write_text("".join(lines))
    write_pickles(folder, random_tensors(qwen_vl_shapes(config), seed))
    return folder


def write_pickles(folder, tensors):
    places = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        torch.save(
            {name: tensor for name, tensor in tensors.items() if places[name] == shard}, folder / shard
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def group_neighbours(tensors):
    """Rounding can flip a merge. If the patches form 64 clear groups, each ends as one token all the same."""
    torch.manual_seed(0)
    for name, table in tensors.items():
        if name.endswith("pos_embed"):
            table[0, 1:] += 3 * torch.randn(64, table.shape[2]).repeat_interleave(table.shape[1] // 64, dim=0)


def write_adapter(folder, base, layer, outputs, inputs):
    """PEFT cannot load these models, so this writes its files by hand. Gives the two factors."""
    folder.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    factors = {"A": 0.2 * torch.randn(2, inputs), "B": 0.2 * torch.randn(outputs, 2)}
    tensors = {f"base_model.model.{layer}.lora_{part}.weight": each for part, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return factors.values()


WRITERS = {VIDEOCHAT: videochat_checkpoint, QWEN_VL: qwen_vl_checkpoint}


SEEING = ["idefics3", *FAMILIES, *WRITERS]


STAGES = {"llm_compress_layer_list": [1, 2, 3], "llm_image_token_ratio_list": [1, 0.75, 0.4, 0.1]}


def changed(checkpoint, tmp_path, **settings):
    folder = copy(checkpoint, tmp_path / "changed")
    edit_json(folder / "config.json", **settings)
    return folder


def compressing(checkpoint, tmp_path, kind="uniform0_attention"):
    return changed(checkpoint, tmp_path, mm_llm_compress=True, llm_compress_type=kind, **STAGES)
