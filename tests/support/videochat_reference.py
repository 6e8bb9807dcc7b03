"""VideoChat-Flash in float32. Blocks and the decoder are transformers'; the rest is plain loops."""

import json

import av
import numpy as np
import torch
import torch.nn.functional as functional
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from transformers.models.internvl.modeling_internvl import InternVLVisionLayer

from tests.support.films import every_frame
from tests.support.remote_checkpoints import TOWER, qwen2_decoder

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
INTERNVL_NAMES = {
    "attention.projection_layer": "attn.proj",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_1": "ls1.weight",
    "lambda_2": "ls2.weight",
}


def sampled_frames(count, rate):
    fewest = 64 if count >= 64 else 8 * (count // 8)
    wanted = max(fewest, min(512, 8 * max(1, int(count / rate // 8))))
    edges = [int(edge) for edge in np.linspace(0, count, min(wanted, count) + 1)]
    chosen = [(edges[at] + edges[at + 1] - 1) // 2 for at in range(len(edges) - 1)]
    return chosen + [chosen[-1]] * (wanted - len(chosen))


def best_grid(width, height):
    best = (0, float("inf"), None)
    for columns in range(1, 7):
        for rows in range(1, 7):
            scale = min(224 * columns / width, 224 * rows / height)
            used = min(int(width * scale) * int(height * scale), width * height)
            spare = 224 * 224 * columns * rows - used
            if used > best[0] or (used == best[0] and spare < best[1]):
                best = (used, spare, (columns, rows))
    return best[2]


class VideoChat:
    def __init__(self, checkpoint):
        self.config = json.loads((checkpoint / "config.json").read_text())
        self.weights = {
            name: each.float() for name, each in load_file(checkpoint / "model.safetensors").items()
        }
        self.tokenizer = hf.Qwen2Tokenizer.from_pretrained(checkpoint)
        self.decoder = qwen2_decoder(self.config)
        self.decoder.load_state_dict({name: self.weights[name] for name in self.decoder.state_dict()})
        self.blocks = [self.block(index) for index in range(41 + self.config["mm_vision_select_layer"])]

    def block(self, index):
        width, prefix = self.config["mm_hidden_size"], f"{TOWER}.blocks.{index}."
        config = hf.InternVLVisionConfig(
            hidden_size=width,
            intermediate_size=width * 48 // 11,
            num_attention_heads=16,
            norm_type="rms_norm",
            use_qk_norm=True,
            attention_bias=False,
            hidden_act="gelu",
            layer_norm_eps=1e-6,
            attn_implementation="sdpa",
        )
        layer, state = InternVLVisionLayer(config).eval(), {}
        for part, third in zip("qkv", self.weights[f"{prefix}attn.qkv.weight"].chunk(3), strict=True):
            state[f"attention.{part}_proj.weight"] = third
        for name in layer.state_dict().keys() - state.keys():
            ours = name
            for old, new in INTERNVL_NAMES.items():
                ours = ours.replace(old, new)
            state[name] = self.weights[prefix + ours]
        layer.load_state_dict(state)
        return layer

    @torch.no_grad()
    def clip(self, frames):
        """Four frames, or one view, to 64 tokens."""
        w = self.weights
        squares = np.stack([frame.resize((224, 224), Image.Resampling.BICUBIC) for frame in frames])
        pixels = ((torch.tensor(squares) / 255 - MEAN) / STD).permute(3, 0, 1, 2)[None]
        kernel, bias = (w[f"{TOWER}.patch_embed.proj.{kind}"] for kind in ("weight", "bias"))
        x = functional.conv3d(pixels, kernel, bias, stride=(1, 14, 14)).flatten(2).mT
        x = torch.cat([w[f"{TOWER}.cls_token"], x], dim=1)
        x = x + w[f"{TOWER}.pos_embed" if len(frames) == 4 else f"{TOWER}.img_pos_embed"]
        for block in self.blocks:
            x = block(x)
        x = merged(x[0, 1:])
        for index in (0, 2):
            x = functional.linear(
                x, *(w[f"model.mm_projector.mlp.{index}.{kind}"] for kind in ("weight", "bias"))
            )
            x = x if index else functional.gelu(x)
        return x

    def picture(self, image, tiled=True):
        whole = self.clip([image])
        if not tiled:
            return whole
        columns, rows = best_grid(*image.size)
        canvas, lines = image.resize((224 * columns, 224 * rows)), []
        for row in range(rows):
            corners = [(224 * column, 224 * row) for column in range(columns)]
            tiles = [self.clip([canvas.crop((x, y, x + 224, y + 224))]) for x, y in corners]
            lines += [tile[8 * line : 8 * line + 8] for line in range(8) for tile in tiles]
        return torch.cat([whole, *lines])

    def video(self, path):
        """Its features, and the sentence about its time."""
        frames = every_frame(path)
        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate)
        chosen = [Image.fromarray(frames[index]) for index in sampled_frames(len(frames), rate)]
        features = torch.cat([self.clip(chosen[at : at + 4]) for at in range(0, len(chosen), 4)])
        seconds = len(frames) / rate
        words = f"The video lasts for {seconds:.2f} seconds, and {len(chosen)} frames are uniformly sampled"
        return features, f"{words} from it. "

    @torch.no_grad()
    def prompt(self, messages):
        """The embeddings, and the rows of the first medium."""
        text, media = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n", []
        for message in messages:
            text += f"<|im_start|>{message['role']}\n"
            for part in message["content"]:
                if part["type"] == "text":
                    text += part["text"]
                else:
                    features, words = (
                        self.video(part["video"]) if "video" in part else (self.picture(part["image"]), "")
                    )
                    text, media = f"{text}<image>\n{words}", [*media, features]
            text += "<|im_end|>\n"
        first, *others = (
            self.embed(self.tokenizer.encode(each))
            for each in f"{text}<|im_start|>assistant\n".split("<image>")
        )
        rows = torch.cat([first, *(each for pair in zip(media, others, strict=True) for each in pair)])
        return rows, range(len(first), len(first) + len(media[0])) if media else None

    def embed(self, ids):
        return self.weights["model.embed_tokens.weight"][ids]

    @torch.no_grad()
    def logits(self, messages, answer):
        """The prompt's length, and the logits before each token of the answer. Nothing is cached."""
        x, visual = self.prompt(messages)
        length, x = len(x), torch.cat([x, self.embed(list(answer[:-1]))])[None]
        if not self.config["mm_llm_compress"] or visual is None:
            return length, self.decoder(inputs_embeds=x).logits[0, -len(answer) :].numpy()

        model, present = self.decoder.model, len(visual)
        for index, layer in enumerate(model.layers):
            if index in (stages := self.config["llm_compress_layer_list"]):
                stage, kind = stages.index(index), self.config["llm_compress_type"]
                count = int(len(visual) * self.config["llm_image_token_ratio_list"][stage + 1])
                if kind == "uniform" or (kind.startswith("uniform") and stage <= int(kind[7])):
                    kept = torch.linspace(0, present - 1, count, dtype=torch.long)
                else:
                    _, attention = layer.self_attn(layer.input_layernorm(x), **self.places(x))
                    scores = attention[0, :, -len(answer), visual.start : visual.start + present].mean(0)
                    kept = scores.topk(count).indices.sort().values
                x = torch.cat(
                    [x[:, : visual.start], x[:, visual.start + kept], x[:, visual.start + present :]], dim=1
                )
                present = count
            x = layer(x, **self.places(x))
        return length, self.decoder.lm_head(model.norm(x))[0, -len(answer) :].numpy()

    def places(self, x):
        count = x.shape[1]
        return {
            "position_embeddings": self.decoder.model.rotary_emb(x, torch.arange(count)[None]),
            "attention_mask": torch.full((1, 1, count, count), -torch.inf).triu(1),
        }


def merged(x):
    sizes = [1] * len(x)
    while len(x) > 64:
        metric = functional.normalize(x.view(len(x), 16, -1).mean(1), dim=1, eps=0)
        sums, weights = [x[j] * sizes[j] for j in range(1, len(x), 2)], sizes[1::2]
        for i in range(0, len(x), 2):
            (first, second), (j, _) = (metric[1::2] @ metric[i]).topk(2)
            assert first - second > 2e-6, "rounding could decide this match, so choose other inputs"
            sums[j], weights[j] = sums[j] + x[i] * sizes[i], weights[j] + sizes[i]
        x, sizes = torch.stack(sums) / torch.tensor(weights)[:, None], weights
    return x
