"""Qwen-VL in float32, put together from torch's, transformers' and tiktoken's parts."""

import base64
import json
import math
import unicodedata

import numpy as np
import tiktoken
import torch
import torch.nn.functional as functional
import transformers as hf
from PIL import Image
from transformers.models.clip.modeling_clip import CLIPEncoderLayer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<img>", "</img>", "<imgpad>"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205)), *TAGS]
CLIP_NAMES = {"layer_norm": "ln_", "self_attn": "attn", "fc1": "c_fc", "fc2": "c_proj"}
QWEN2_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
    "gate_proj": "w2",
    "up_proj": "w1",
    "down_proj": "c_proj",
}


def tiktoken_encoding(path):
    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())
    }
    special = {token: id_ for id_, token in enumerate(SPECIAL, len(ranks))}
    return tiktoken.Encoding("qwen", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def loaded(module, weights, names, given, prefix=""):
    """`given` holds tensors that are not simply renamed."""
    state = dict(given)
    for name in module.state_dict().keys() - state.keys():
        stored = name
        for old, new in names.items():
            stored = stored.replace(old, new)
        state[name] = weights[prefix + stored]
    module.load_state_dict(state)
    return module.eval()


def stretched(table):
    planes = table.T.reshape(1, -1, 16, 16)
    return functional.interpolate(planes, size=32, mode="bicubic", align_corners=False).flatten(2)[0].T


class QwenVl:
    def __init__(self, checkpoint):
        self.config = json.loads((checkpoint / "config.json").read_text())
        self.raw = json.loads((checkpoint / "generation_config.json").read_text())["chat_format"] == "raw"
        self.weights = {
            name: each.float()
            for shard in checkpoint.glob("*.bin")
            for name, each in torch.load(shard).items()
        }
        self.visual = {name.removeprefix("transformer.visual."): each for name, each in self.weights.items()}
        self.encoding = tiktoken_encoding(checkpoint / "qwen.tiktoken")

    def block(self, index):
        sizes, prefix = self.config["visual"], f"transformer.resblocks.{index}."
        config = hf.CLIPVisionConfig(
            hidden_size=sizes["width"],
            intermediate_size=int(sizes["width"] * sizes["mlp_ratio"]),
            num_attention_heads=sizes["heads"],
            hidden_act="gelu",
            layer_norm_eps=1e-6,
            attn_implementation="sdpa",
        )
        given = {}
        for kind in ("weight", "bias"):
            by_head = self.visual[f"{prefix}attn.in_proj.{kind}"].unflatten(0, (sizes["heads"], 3, -1))
            given |= {
                f"self_attn.{part}_proj.{kind}": by_head[:, at].flatten(0, 1) for at, part in enumerate("qkv")
            }
        return loaded(CLIPEncoderLayer(config), self.visual, CLIP_NAMES, given, prefix)

    def norm(self, x, name):
        return functional.layer_norm(
            x, x.shape[-1:], self.visual[f"{name}.weight"], self.visual[f"{name}.bias"], 1e-6
        )

    @torch.no_grad()
    def picture(self, image):
        w, width = self.visual, self.config["hidden_size"]
        square = torch.tensor(np.asarray(image.resize((448, 448), Image.Resampling.BICUBIC)))
        pixels = ((square / 255 - torch.tensor(OPENAI_CLIP_MEAN)) / torch.tensor(OPENAI_CLIP_STD)).permute(
            2, 0, 1
        )
        x = functional.conv2d(pixels, w["conv1.weight"], stride=14).flatten(1).T
        x = self.norm(x + stretched(w["positional_embedding"]), "ln_pre")[None]
        for index in range(self.config["visual"]["layers"]):
            x = self.block(index)(x, None)
        x = self.norm(x[0] @ w["attn_pool.kv_proj.weight"].T, "attn_pool.ln_kv")
        attention = loaded(torch.nn.MultiheadAttention(width, width // 128), w, {}, {}, "attn_pool.attn.")
        queries, table = self.norm(w["attn_pool.query"], "attn_pool.ln_q"), w["attn_pool.pos_embed"]
        x, _ = attention(queries + table, x + stretched(table), x)
        return self.norm(x, "ln_post") @ w["proj"]

    def decoder(self, length):
        """Qwen2's, with the rotary base for a prompt of this length, and logn on its queries."""
        config, size, trained = self.config, self.config["kv_channels"], self.config["seq_length"]
        alpha = (
            max(1, 2 ** math.ceil(math.log2(length / trained) + 1) - 1) if config["use_dynamic_ntk"] else 1
        )
        settings = hf.Qwen2Config(
            **{
                key: config[key]
                for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
            },
            num_key_value_heads=config["num_attention_heads"],
            intermediate_size=config["intermediate_size"] // 2,
            rms_norm_eps=config["layer_norm_epsilon"],
            rope_theta=config["rotary_emb_base"] * alpha ** (size / (size - 2)),
        )
        given = {
            f"model.layers.{index}.self_attn.{part}_proj.{kind}": third
            for index in range(config["num_hidden_layers"])
            for kind in ("weight", "bias")
            for part, third in zip(
                "qkv", self.weights[f"transformer.h.{index}.attn.c_attn.{kind}"].chunk(3), strict=True
            )
        }
        model = loaded(hf.Qwen2ForCausalLM(settings), self.weights, QWEN2_NAMES, given)

        def logn(module, inputs, queries):
            return queries * torch.tensor(
                [[max(1, math.log(n, trained))] for n in range(1, queries.shape[1] + 1)]
            )

        for layer in model.model.layers if config["use_logn_attn"] else ():
            layer.self_attn.q_proj.register_forward_hook(logn)
        return model

    def ids(self, messages):
        def encode(text, special=frozenset(TAGS)):
            return self.encoding.encode(
                unicodedata.normalize("NFC", text), allowed_special=special, disallowed_special=()
            )

        def content(parts):
            text, pictures = "", 0
            for part in parts:
                pictures += part["type"] == "image"
                text += part.get("text", f"Picture {pictures}: <img>{'<imgpad>' * 256}</img>\n")
            return encode(text)

        if self.raw:
            return content(messages[0]["content"])
        ids, system = (
            [],
            {"role": "system", "content": [{"type": "text", "text": "You are a helpful assistant."}]},
        )
        start, end = (self.encoding.encode_single_token(each) for each in SPECIAL[1:3])
        for message in messages if messages[0]["role"] == "system" else [system, *messages]:
            ids += [
                start,
                *encode(message["role"]),
                *encode("\n"),
                *content(message["content"]),
                end,
                *encode("\n"),
            ]
        return [*ids, start, *encode("assistant"), *encode("\n")]

    @torch.no_grad()
    def logits(self, messages, answer):
        """The prompt's length, and the logits before each token of the answer. Nothing is cached."""
        ids = self.ids(messages)
        x = self.weights["transformer.wte.weight"][[*ids, *answer[:-1]]]
        starts = [at + 1 for at, id_ in enumerate(ids) if id_ == self.config["visual"]["image_start_id"]]
        pictures = [part["image"] for message in messages for part in message["content"] if "image" in part]
        for start, picture in zip(starts, pictures, strict=True):
            x[start : start + 256] = self.picture(picture)
        return len(ids), self.decoder(len(ids))(inputs_embeds=x[None]).logits[0, -len(answer) :].numpy()
