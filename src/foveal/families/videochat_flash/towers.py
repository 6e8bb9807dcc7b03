"""The two vision transformers. Each turns pixels [frames, 3, side, side] into [frames * patches, width]."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from foveal.architecture import TowerConfig
from foveal.checkpoint.weight import Floats, Weight
from foveal.families.videochat_flash.config import Encoder
from foveal.families.videochat_flash.inputs import CLIP
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count, vector
from foveal.layers.residual import Residual, layer_norm
from foveal.layers.tower import patch_embedding
from foveal.layers.tower_block import BlockLayout, vit_block

_INTERNVIDEO2 = "model.vision_tower.vision_tower"
_UMT = f"{_INTERNVIDEO2}.encoder"
_UMT_GRID = 14  # the patches along a side of the frames that UMT was pretrained on
_PLAIN_BLOCK = BlockLayout(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    mlp_norm="norm2",
    mlp=("mlp.fc1", "mlp.fc2"),
    qkv_bias=False,
)
_INTERNVIDEO2_BLOCK = replace(
    _PLAIN_BLOCK, rms_norms=True, qk_norms=("attn.q_norm", "attn.k_norm"), layer_scales=("ls1", "ls2")
)
_UMT_BLOCK = replace(_PLAIN_BLOCK, qv_biases=("attn.q_bias", "attn.v_bias"))


def internvideo2(g: Graph, pixels: Value, frames: Count, encoder: Encoder, tower: TowerConfig) -> Value:
    """It has a class token, and one table of learned position embeddings for views and one for clips."""
    name, width, patches = _INTERNVIDEO2, tower.width, encoder.patches
    x = _embed(g, pixels, name, encoder, width)
    x = g.op("Concat", g.parameter(f"{name}.cls_token", 1, 1, width), x, axis=1)

    for_views = g.parameter(f"{name}.img_pos_embed", 1, 1 + patches, width)
    for_clips = g.parameter(f"{name}.pos_embed", 1, 1 + CLIP * patches, width)
    start, end = frames // CLIP * (1 + patches), frames * patches + 1
    x = g.op("Add", x, _rows(g, g.op("Concat", for_views, for_clips, axis=1), start, start + end))
    x = _blocks(g, x, name, tower, _INTERNVIDEO2_BLOCK)
    return g.reshape(_rows(g, x, 1, end), -1, width)  # without the class token


def umt(g: Graph, pixels: Value, frames: Count, encoder: Encoder, tower: TowerConfig) -> Value:
    """It has a final norm, and fixed position embeddings. A view takes those of a clip's first frame."""
    x = _embed(g, pixels, _UMT, encoder, tower.width)
    table = g.floats(_sinusoids(encoder.side // encoder.patch, tower.width))
    x = g.op("Add", x, _rows(g, g.reshape(table, 1, -1, tower.width), 0, frames * encoder.patches))
    x = _blocks(g, x, _UMT, tower, _UMT_BLOCK)
    return g.reshape(layer_norm(g, x, f"{_UMT}.vision_layernorm", tower.width, 1e-12), -1, tower.width)


def _embed(g: Graph, pixels: Value, name: str, encoder: Encoder, width: int) -> Value:
    return patch_embedding(
        g, pixels, f"{name}.patch_embed.proj", side=encoder.side, patch=encoder.patch, width=width, clip=True
    )


def _blocks(g: Graph, x: Value, name: str, tower: TowerConfig, layout: BlockLayout) -> Value:
    stream = Residual(g, x, tower.width, tower.norm_eps)
    for index in range(tower.layers):
        vit_block(g, stream, f"{name}.blocks.{index}", tower, layout)
    return stream.total()


def _rows(g: Graph, x: Value, start: Count, stop: Count) -> Value:
    """x[:, start:stop]"""
    return g.op("Slice", x, *(vector(g, each) for each in (start, stop, 1)))


def _sinusoids(grid: int, width: int) -> Weight:
    """UMT's position embeddings, which no checkpoint stores: [CLIP * grid², width].

    The patches of a clip of the pretrained size are numbered straight through its frames. Each frame's
    embeddings are then resized to `grid`.
    """

    def by_frame() -> Iterator[Floats]:
        channels, resize = np.arange(width), _bicubic(_UMT_GRID, grid)
        for positions in np.arange(CLIP * _UMT_GRID**2).reshape(CLIP, _UMT_GRID, _UMT_GRID, 1):
            angles = positions / 10_000 ** (channels // 2 * 2 / width)
            table = np.where(channels % 2, np.cos(angles), np.sin(angles))
            table = np.einsum("ar,bc,rcw->abw", resize, resize, table, optimize=True)
            yield table.reshape(-1, width).astype(np.float32, order="C")

    return Weight(f"{_UMT}.pos_embed", (CLIP * grid**2, width), by_frame)


def _bicubic(old: int, new: int) -> Floats:
    """The matrix [new, old] that resizes one axis as torch's bicubic mode does, repeating the edges."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance, a = np.abs(taps - centres), -0.75
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), np.where(distance <= 1, near, far))
    return matrix
