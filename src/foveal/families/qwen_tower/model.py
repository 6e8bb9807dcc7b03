"""The vision graph: the patches of a picture, or of one group of frames, to visual tokens."""

from collections.abc import Sequence

import numpy as np

from foveal.families.qwen_tower.config import NORM_EPS, TowerSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate
from foveal.layers.linear import Role, linear, product
from foveal.layers.residual import Residual, layer_norm, rms_norm
from foveal.layers.rotary import angles, rotate
from foveal.layers.tower import mlp
from foveal.layers.tower_attention import full_attention, padding_mask, window_attention


class Tower:
    """Starts with the patches embedded. A family runs the blocks, and merges what it wants of them."""

    def __init__(self, g: Graph, settings: TowerSettings, name: str) -> None:
        self._g, self._settings, self._name = g, settings, name
        self._blocks = settings.blocks()
        width, patch = self._blocks.width, settings.patch_size
        kernel = g.tensors.take(
            f"{name}.patch_embed.proj.weight", width, 3, settings.temporal_patch_size, patch, patch
        )
        bias = g.tensors.take(f"{name}.patch_embed.proj.bias", width) if settings.patch_bias else None
        row = kernel.as_matrix().shape[1]
        pixels = g.reshape(g.cast(g.input("pixel_values", np.float32, ["patches", row]), g.dtype), 1, -1, row)
        self.stream = Residual(g, product(g, pixels, kernel.as_matrix(), bias, Role.EXACT), width, NORM_EPS)
        self.angles = angles(g, "patch_positions", [1, "patches"], settings.rope())  # rows, then columns
        self._padding = padding_mask(g)
        self._windows = (
            window_attention(g, (settings.window * settings.spatial_merge_size) ** 2)
            if settings.window
            else None
        )

    def block(self, index: int) -> None:
        g, name, settings, stream = self._g, f"{self._name}.blocks.{index}", self._settings, self.stream
        width, heads = self._blocks.width, self._blocks.heads
        norm = stream.rms_norm if settings.rms_norms else stream.layer_norm
        qkv = linear(
            g, norm(f"{name}.norm1"), f"{name}.attn.qkv", width, 3 * width, bias=True, role=Role.TOWER
        )
        query, key, value = g.split(qkv, width, width, width)
        query, key = rotate(g, query, key, self.angles, heads, heads)
        if self._windows and settings.has_windows(index):
            x = self._windows(query, key, value, heads, width)
        else:
            x = full_attention(g, query, key, value, heads, self._padding)
        stream.add(linear(g, x, f"{name}.attn.proj", width, width, bias=True, role=Role.TOWER_UNEVEN))
        stream.add(
            mlp(g, norm(f"{name}.norm2"), [f"{name}.mlp.{each}" for each in settings.mlp_names], self._blocks)
        )

    def merge(self, merger: str, *, norm_joined: bool = False) -> Value:
        """Join the patches of each visual token: [1, patches, width] to [1, tokens, output width]."""
        g, settings = self._g, self._settings
        norm_name, first, second = (f"{self._name}.{merger}.{each}" for each in settings.merger_names)
        width, _, output = settings.widths
        joined = width * settings.spatial_merge_size**2
        norm = rms_norm if settings.rms_norms else layer_norm
        normed = joined if norm_joined else width
        x = norm(g, g.reshape(self.stream.total(), 1, -1, normed), norm_name, normed, NORM_EPS)
        x = linear(g, g.reshape(x, 1, -1, joined), first, joined, joined, bias=True, role=Role.SENSITIVE)
        return linear(g, activate(g, x, "gelu"), second, joined, output, bias=True, role=Role.SENSITIVE)


def whole_tower(g: Graph, settings: TowerSettings, name: str) -> Value:
    tower = Tower(g, settings, name)
    for index in range(settings.depth):
        tower.block(index)
    return tower.merge("merger")


def output_features(g: Graph, features: Sequence[Value], width: int) -> None:
    """Each visual token's embedding, with any additions for the decoder's layers beside it."""
    total = width * len(features)
    g.output("features", g.reshape(g.op("Concat", *features, axis=2), -1, total), g.dtype, ["tokens", total])
