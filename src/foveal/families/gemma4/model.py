"""The vision encoder turns the patches of one picture or frame into visual tokens."""

import math

import numpy as np

from foveal.checkpoint.weight import Weight
from foveal.families.gemma4.config import EMBEDDER, EmbedderSettings, TowerSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.linear import Role, linear
from foveal.layers.residual import Residual, layer_norm, rms_norm
from foveal.layers.rotary import angles
from foveal.layers.tower import patch_pixels
from foveal.layers.tower_block import BlockLayout, vit_block

_TOWER = "model.vision_tower"
_LAYER_NORM_EPS = 1e-5  # PyTorch's default, which no setting changes


def vision(g: Graph, settings: TowerSettings | EmbedderSettings, text_width: int) -> None:
    row = 3 * settings.patches()["patch"] ** 2
    pixels = patch_pixels(g, row)
    if isinstance(settings, TowerSettings):
        x = _pooled(g, _tower(g, pixels, row, settings), settings)
    else:
        x = _embedded(g, pixels, row, settings)
    projection, width = f"{EMBEDDER}.embedding_projection", settings.tower().width
    x = linear(g, x, projection, width, text_width, bias=False, role=Role.SENSITIVE)
    g.output("features", g.reshape(x, -1, text_width), g.dtype, ["tokens", text_width])


def _tower(g: Graph, pixels: Value, row: int, settings: TowerSettings) -> Value:
    """[1, patches, row] to [1, patches, width]."""
    tower, embedder = settings.tower(), f"{_TOWER}.patch_embedder"
    layout = BlockLayout(
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.o_proj",
        mlp_norm="pre_feedforward_layernorm",
        mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        rms_norms=True,
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        value_norm=True,
        unscaled_scores=True,
        rotates_by_axis=True,
        wrapped=True,
        clamped=settings.use_clipped_linears,
    )
    x = g.times(g.op("Sub", pixels, g.constant(0.5, g.dtype)), 2)
    x = linear(g, x, f"{embedder}.input_proj", row, tower.width, bias=False, role=Role.EXACT)
    stream = Residual(g, x, tower.width, tower.norm_eps)

    rotary = angles(g, "patch_positions", [1, "patches"], settings.rope())
    assert rotary.positions is not None
    count = settings.position_embedding_size
    table = g.tensors.take(f"{embedder}.position_embedding_table", 2, count, tower.width)
    stream.add(_position_embeddings(g, table, rotary.positions, axis=0))
    for index in range(tower.layers):
        vit_block(g, stream, f"{_TOWER}.encoder.layers.{index}", tower, layout, angles=rotary)
    return stream.total()


def _pooled(g: Graph, x: Value, settings: TowerSettings) -> Value:
    """The normed mean of each visual token's patches. It is in f32, since it can pass the range of f16."""
    width, pool = settings.hidden_size, settings.pooling_kernel_size
    x = g.cast(x, np.float32)
    if pool > 1:
        members = g.op("Gather", x, g.input("token_patches", np.int64, ["tokens", pool**2]), axis=1)
        x = g.op("ReduceMean", members, g.constant([2], np.int64), keepdims=0)  # [1, tokens, width]
    x = g.op("Mul", x, g.constant(math.sqrt(width), np.float32))
    if settings.standardize:
        bias, scale = (g.tensors.take(f"{_TOWER}.std_{each}", width) for each in ("bias", "scale"))
        x = g.op("Mul", g.op("Sub", x, g.floats(bias, np.float32)), g.floats(scale, np.float32))
    x = g.op("RMSNormalization", x, g.constant(np.ones(width), np.float32), epsilon=settings.rms_norm_eps)
    return g.cast(x, g.dtype)


def _embedded(g: Graph, pixels: Value, row: int, settings: EmbedderSettings) -> Value:
    """The 12B model's visual tokens, before their projection: [1, tokens, row] to [1, tokens, width]."""
    width = settings.mm_embed_dim
    x = layer_norm(g, pixels, f"{EMBEDDER}.patch_ln1", row, _LAYER_NORM_EPS)
    x = linear(g, x, f"{EMBEDDER}.patch_dense", row, width, bias=True, role=Role.SENSITIVE)
    x = layer_norm(g, x, f"{EMBEDDER}.patch_ln2", width, _LAYER_NORM_EPS)
    table = g.tensors.take(f"{EMBEDDER}.pos_embedding", settings.mm_posemb_size, 2, width)
    positions = g.input("patch_positions", np.int64, [2, 1, "patches"])
    x = g.op("Add", x, _position_embeddings(g, table, positions, axis=1))
    x = layer_norm(g, x, f"{EMBEDDER}.pos_norm", width, _LAYER_NORM_EPS)
    return rms_norm(g, x, None, width, settings.rms_norm_eps)


def _position_embeddings(g: Graph, table: Weight, positions: Value, *, axis: int) -> Value:
    """The sum of the embeddings of each patch's column and row, which lie along the table's `axis`."""
    width, count = table.shape[-1], table.shape[1 - axis]
    rows = g.floats(table.map(lambda chunk: chunk.reshape(-1, width), (2 * count, width)))
    step, second = (1, count) if axis == 0 else (2, 1)
    places = g.op("Mul", positions, g.constant(step, np.int64))
    places = g.op("Add", places, g.constant([[[0]], [[second]]], np.int64))
    return g.op("ReduceSum", g.op("Gather", rows, places), g.constant([0], np.int64), keepdims=0)
