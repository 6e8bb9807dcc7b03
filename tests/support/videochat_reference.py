"""VideoChat-Flash in float32. Blocks and the decoder are transformers'; the rest is plain loops."""

import json
from itertools import pairwise

import av
import numpy as np
import torch
import torch.nn.functional as functional
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from transformers.models.internvl.modeling_internvl import InternVLVisionLayer
from transformers.models.videomae.modeling_videomae import VideoMAELayer, get_sinusoid_encoding_table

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
VIDEOMAE_NAMES = {
    "attention.attention.query.bias": "attn.q_bias",
    "attention.attention.value.bias": "attn.v_bias",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
}


def sampled_frames(count, rate):
    fewest = 64 if count >= 64 else 8 * (count // 8)
    wanted = max(fewest, min(512, 8 * max(1, int(count / rate // 8))))
    edges = [int(edge) for edge in np.linspace(0, count, min(wanted, count) + 1)]
    chosen = [(edges[at] + edges[at + 1] - 1) // 2 for at in range(len(edges) - 1)]
    return chosen + [chosen[-1]] * (wanted - len(chosen))


def best_grid(width, height, side=224):
    best = (0, float("inf"), None)
    for columns in range(1, 7):
        for rows in range(1, 7):
            scale = min(side * columns / width, side * rows / height)
            used = min(int(width * scale) * int(height * scale), width * height)
            spare = side * side * columns * rows - used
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
        self.decoder.load_state_dict(
            {name: self.weights[name] for name, _ in self.decoder.named_parameters()},
            strict=not self.config["tie_word_embeddings"],
        )
        tower, last = self.config["mm_vision_tower"], self.config["mm_vision_select_layer"]
        self.is_umt, self.side = "umt" in tower, 448 if "umt-hd" in tower else 224
        block, depth = (self.videomae_block, 24) if self.is_umt else (self.internvl_block, 40)
        self.blocks = [block(index) for index in range(depth + last + 1)]

    def videomae_block(self, index):
        width = self.config["mm_hidden_size"]
        config = hf.VideoMAEConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=16,
            layer_norm_eps=1e-6,
            attn_implementation="sdpa",
        )
        thirds = [f"attention.attention.{part}.weight" for part in ("query", "key", "value")]
        return self.filled(VideoMAELayer(config), f"{TOWER}.encoder.blocks.{index}.", thirds, VIDEOMAE_NAMES)

    def internvl_block(self, index):
        width = self.config["mm_hidden_size"]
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
        thirds = [f"attention.{part}_proj.weight" for part in "qkv"]
        return self.filled(InternVLVisionLayer(config), f"{TOWER}.blocks.{index}.", thirds, INTERNVL_NAMES)

    def filled(self, layer, prefix, thirds, names):
        state = dict(zip(thirds, self.weights[f"{prefix}attn.qkv.weight"].chunk(3), strict=True))
        for name in layer.state_dict().keys() - state.keys():
            ours = name
            for old, new in names.items():
                ours = ours.replace(old, new)
            state[name] = self.weights[prefix + ours]
        layer.load_state_dict(state)
        return layer.eval()

    def patches(self, pixels, tower):
        kernel, bias = (self.weights[f"{tower}.patch_embed.proj.{kind}"] for kind in ("weight", "bias"))
        return functional.conv3d(pixels, kernel, bias, stride=kernel.shape[2:]).flatten(2).mT

    def internvideo2(self, pixels, frames):
        x = torch.cat([self.weights[f"{TOWER}.cls_token"], self.patches(pixels, TOWER)], dim=1)
        x = x + self.weights[f"{TOWER}.pos_embed" if frames == 4 else f"{TOWER}.img_pos_embed"]
        for block in self.blocks:
            x = block(x)
        return x[0, 1:]

    def umt(self, pixels, frames):
        width = self.config["mm_hidden_size"]
        planes = get_sinusoid_encoding_table(frames * 196, width).view(frames, 14, 14, -1).permute(0, 3, 1, 2)
        planes = functional.interpolate(planes, size=self.side // 16, mode="bicubic")
        x = self.patches(pixels, f"{TOWER}.encoder") + planes.permute(0, 2, 3, 1).reshape(-1, width)
        for block in self.blocks:
            x = block(x)
        norm = (self.weights[f"{TOWER}.encoder.vision_layernorm.{kind}"] for kind in ("weight", "bias"))
        return functional.layer_norm(x[0], (width,), *norm, eps=1e-12)

    @torch.no_grad()
    def clip(self, frames):
        """Four frames, or one view, to 64 tokens."""
        w, size = self.weights, (self.side, self.side)
        squares = np.stack([frame.resize(size, Image.Resampling.BICUBIC) for frame in frames])
        pixels = ((torch.tensor(squares) / 255 - MEAN) / STD).permute(3, 0, 1, 2)[None]
        x = merged((self.umt if self.is_umt else self.internvideo2)(pixels, len(frames)))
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
        side = self.side
        columns, rows = best_grid(*image.size, side)
        canvas, lines = image.resize((side * columns, side * rows)), []
        for row in range(rows):
            corners = [(side * column, side * row) for column in range(columns)]
            tiles = [self.clip([canvas.crop((x, y, x + side, y + side))]) for x, y in corners]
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
        matches = []
        for i in range(0, len(x), 2):
            (first, second), (j, _) = (metric[1::2] @ metric[i]).topk(2)
            assert first - second > 2e-6, "rounding could decide this match, so choose other inputs"
            matches.append((float(first), i, int(j)))
        matches.sort(reverse=True)
        count = min(len(x) - 64, len(matches))
        for (first, *_), (second, *_) in pairwise(matches[count - 1 :]):
            assert first - second > 2e-6, "rounding could decide this order, so choose other inputs"

        sums, weights = [x[j] * sizes[j] for j in range(1, len(x), 2)], sizes[1::2]
        for _, i, j in matches[:count]:
            sums[j], weights[j] = sums[j] + x[i] * sizes[i], weights[j] + sizes[i]
        kept = [i for _, i, _ in matches[count:]]
        x = torch.cat([x[kept], torch.stack(sums) / torch.tensor(weights)[:, None]])
        sizes = [sizes[i] for i in kept] + weights
    return x
