"""The vision encoder turns a clip of four frames, or one view of an image, into 64 visual tokens."""

import numpy as np

from foveal.architecture import TowerConfig
from foveal.families.videochat_flash.inputs import CLIP, PATCH, SIDE, TOKENS_A_SIDE
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count, length, vector
from foveal.layers.activations import activate
from foveal.layers.linear import Role, linear
from foveal.layers.residual import Residual
from foveal.layers.tower import add_rows, patch_embedding
from foveal.layers.tower_block import BlockLayout, vit_block

_TOWER = "model.vision_tower.vision_tower"
_PROJECTOR = "model.mm_projector.mlp"
_PATCHES = (SIDE // PATCH) ** 2  # of a frame
_END = np.iinfo(np.int64).max
_BLOCK = BlockLayout(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    mlp_norm="norm2",
    mlp=("mlp.fc1", "mlp.fc2"),
    rms_norms=True,
    qkv_bias=False,
    qk_norms=("attn.q_norm", "attn.k_norm"),
    layer_scales=("ls1", "ls2"),
)


def vision(g: Graph, tower: TowerConfig, output: int) -> None:
    pixels = g.input("pixel_values", np.float32, ["frames", 3, SIDE, SIDE])
    frames = length(g, pixels, "frames")
    stream = Residual(g, _embed(g, g.cast(pixels, g.dtype), frames, tower.width), tower.width, tower.norm_eps)
    for index in range(tower.layers):
        vit_block(g, stream, f"{_TOWER}.blocks.{index}", tower, _BLOCK)

    x = _merge(g, g.reshape(stream.total(), -1, tower.width), frames, tower)
    x = linear(
        g,
        g.reshape(x, 1, -1, tower.width),
        f"{_PROJECTOR}.0",
        tower.width,
        output,
        bias=True,
        role=Role.SENSITIVE,
    )
    x = linear(g, activate(g, x, "gelu"), f"{_PROJECTOR}.2", output, output, bias=True, role=Role.SENSITIVE)
    g.output("features", g.reshape(x, -1, output), g.dtype, [TOKENS_A_SIDE**2, output])


def _embed(g: Graph, pixels: Value, frames: Count, width: int) -> Value:
    """The class token and the patches, with position embeddings: [1, 1 + frames * patches, width]."""
    x = patch_embedding(
        g, pixels, f"{_TOWER}.patch_embed.proj", side=SIDE, patch=PATCH, width=width, clip=True
    )
    x = g.op("Concat", g.parameter(f"{_TOWER}.cls_token", 1, 1, width), x, axis=1)

    for_views = g.parameter(f"{_TOWER}.img_pos_embed", 1, 1 + _PATCHES, width)
    for_clips = g.parameter(f"{_TOWER}.pos_embed", 1, 1 + CLIP * _PATCHES, width)
    start = frames // CLIP * (1 + _PATCHES)
    bounds = (vector(g, each) for each in (start, start + frames * _PATCHES + 1, 1))
    tables = g.op("Concat", for_views, for_clips, axis=1)
    return g.op("Add", x, g.op("Slice", tables, *bounds))


def _merge(g: Graph, x: Value, frames: Count, tower: TowerConfig) -> Value:
    """Token merging (ToMe), in float32: [1 + patches, width] to [64, width].

    A clip is halved four times and a view twice, so for a view the first two rounds change nothing.
    """
    x, count = g.cast(_every(g, x, 1, 1), np.float32), frames * _PATCHES  # without the class token
    sizes = g.op(
        "Slice", g.constant(np.ones((CLIP * _PATCHES, 1)), np.float32), vector(g, 0), vector(g, count)
    )
    for active in (frames // CLIP, frames // CLIP, 1, 1):
        count = count // (active + 1)
        x, sizes = _halve(g, x, sizes, active, count, tower)
    return g.cast(x, g.dtype)


def _halve(
    g: Graph, x: Value, sizes: Value, active: Count, left: Count, tower: TowerConfig
) -> tuple[Value, Value]:
    """One round of merging, after which `left` tokens remain.

    Each even token merges into the most similar odd token. The mean is weighted by `sizes`, the number of
    patches that each token already stands for. If `active` is 0, the round leaves every token as it is.
    """
    metric = g.op("ReduceMean", g.reshape(x, 0, tower.heads, -1), vector(g, 1), keepdims=0)
    metric = g.op("Div", metric, g.op("ReduceL2", metric, vector(g, 1)))
    staying = g.op("Transpose", _every(g, metric, active, active + 1))
    best = g.op("ArgMax", g.op("MatMul", _every(g, metric, 0, 2), staying), axis=1)  # [even tokens, 1]

    def joined(values: Value) -> Value:
        moved = g.op("Mul", _every(g, values, 0, 2), g.cast(vector(g, active), np.float32))
        return add_rows(g, _every(g, values, active, active + 1), moved, best, left)

    total, sizes = joined(g.op("Mul", x, sizes)), joined(sizes)
    return g.op("Div", total, sizes), sizes


def _every(g: Graph, x: Value, start: Count, step: Count) -> Value:
    """x[start::step]"""
    return g.op("Slice", x, *(vector(g, each) for each in (start, _END, 0, step)))
