"""The vision encoder: a ViT, then a resampler, which is one layer of attention from learned queries."""

import math
from dataclasses import replace

import numpy as np

from foveal.families.qwen_vl.config import VisualSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.linear import Role, linear, product
from foveal.layers.residual import Residual, layer_norm
from foveal.layers.tower import output_tile_features, patch_embedding, repeat_for_tiles, tile_pixels
from foveal.layers.tower_attention import full_attention
from foveal.layers.tower_block import BlockLayout, vit_block

_TOWER = "transformer.visual"
_TABLE_ROWS = 256
_RESAMPLER_HEAD = 128
_BLOCK = BlockLayout(
    attention_norm="ln_1",
    qkv=("attn.in_proj",),
    attention_output="attn.out_proj",
    mlp_norm="ln_2",
    mlp=("mlp.c_fc", "mlp.c_proj"),
    qkv_by_head=True,
)


def vision(g: Graph, settings: VisualSettings) -> None:
    tower, output = settings.tower(), settings.output_dim
    side, patch = settings.image_size, settings.patch_size
    width, eps, grid = tower.width, tower.norm_eps, side // patch

    x = tile_pixels(g, side)
    x = patch_embedding(g, x, f"{_TOWER}.conv1", side=side, patch=patch, width=width, bias=False)
    table = g.floats(g.tensors.take(f"{_TOWER}.positional_embedding", _TABLE_ROWS, width), np.float32)
    x = g.op("Add", x, _interpolate_positions(g, table, _TABLE_ROWS, grid))
    stream = Residual(g, layer_norm(g, x, f"{_TOWER}.ln_pre", width, eps), width, eps)
    for index in range(tower.layers):
        vit_block(g, stream, f"{_TOWER}.transformer.resblocks.{index}", tower, _BLOCK)

    x = layer_norm(g, _resample(g, stream.total(), settings), f"{_TOWER}.ln_post", output, eps)
    stored = g.tensors.take(f"{_TOWER}.proj", output, output)  # [inputs, outputs], unlike a linear layer's
    x = product(g, x, replace(stored, chunks=lambda: iter([stored.whole().T])), None, Role.SENSITIVE)
    output_tile_features(g, x, settings.tokens, output)


def _resample(g: Graph, x: Value, settings: VisualSettings) -> Value:
    """The resampler: [tiles, patches, encoder width] to [tiles, tokens, output width]."""
    name, width, tokens = f"{_TOWER}.attn_pool", settings.output_dim, settings.tokens
    eps, grid = settings.tower().norm_eps, settings.image_size // settings.patch_size
    if settings.width != width:
        x = linear(g, x, f"{name}.kv_proj", settings.width, width, bias=False, role=Role.SENSITIVE)
    x = layer_norm(g, x, f"{name}.ln_kv", width, eps)
    queries = g.reshape(g.parameter(f"{name}.query", tokens, width), 1, tokens, width)
    queries = layer_norm(g, queries, f"{name}.ln_q", width, eps)
    table = g.floats(g.tensors.take(f"{name}.pos_embed", tokens, width), np.float32)

    weight = g.tensors.take(f"{name}.attn.in_proj_weight", 3 * width, width)
    bias = g.tensors.take(f"{name}.attn.in_proj_bias", 3 * width)
    sources = (
        g.op("Add", queries, g.cast(table, g.dtype)),
        g.op("Add", x, _interpolate_positions(g, table, tokens, grid)),
        x,
    )
    query, key, value = (
        product(g, source, weight.rows(at, at + width), bias.rows(at, at + width), Role.SENSITIVE)
        for source, at in zip(sources, range(0, 3 * width, width), strict=True)
    )
    x = full_attention(g, repeat_for_tiles(g, query, x), key, value, width // _RESAMPLER_HEAD)
    return linear(g, x, f"{name}.attn.out_proj", width, width, bias=True, role=Role.SENSITIVE)


def _interpolate_positions(g: Graph, table: Value, rows: int, grid: int) -> Value:
    """Resize position embeddings from a square of [rows, width] to [1, grid², width], as torch's bicubic."""
    side = math.isqrt(rows)
    planes = g.reshape(g.op("Transpose", table), 1, -1, side, side)
    sizes = g.constant([grid, grid], np.int64)
    planes = g.op("Resize", planes, None, None, sizes, axes=[2, 3], mode="cubic", cubic_coeff_a=-0.75)
    return g.cast(g.op("Transpose", g.reshape(planes, 1, -1, grid * grid), perm=[0, 2, 1]), g.dtype)
