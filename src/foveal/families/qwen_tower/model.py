"""Qwen's vision encoder turns the patches of an image, or of one group of frames, into visual tokens."""

from collections.abc import Sequence

from foveal.families.qwen_tower.config import NORM_EPS, TowerSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate
from foveal.layers.linear import Role, linear
from foveal.layers.residual import Residual, layer_norm, rms_norm
from foveal.layers.rotary import angles
from foveal.layers.tower import patch_rows
from foveal.layers.tower_attention import padding_mask, window_attention
from foveal.layers.tower_block import BlockLayout, vit_block


class Tower:
    """The constructor embeds the patches. A family then calls `block` and `merge` in the order it needs."""

    def __init__(self, g: Graph, settings: TowerSettings, name: str) -> None:
        self._g, self._settings, self._name = g, settings, name
        self._blocks = settings.blocks()
        self._layout = BlockLayout(
            attention_norm="norm1",
            qkv=("attn.qkv",),
            attention_output="attn.proj",
            mlp_norm="norm2",
            mlp=tuple(f"mlp.{each}" for each in settings.mlp_names),
            rms_norms=settings.rms_norms,
            qkv_bias=settings.block_biases,
            other_biases=settings.block_biases,
            head_norms=settings.head_norms,
        )
        width, patch = self._blocks.width, settings.patch_size
        kernel = g.tensors.take(
            f"{name}.patch_embed.proj.weight", width, 3, settings.temporal_patch_size, patch, patch
        )
        bias = g.tensors.take(f"{name}.patch_embed.proj.bias", width) if settings.patch_bias else None
        self.stream = Residual(g, patch_rows(g, kernel, bias), width, self._blocks.norm_eps)
        self.angles = angles(g, "patch_positions", [1, "patches"], settings.rope())  # rows, then columns
        self._padding = padding_mask(g)
        self._windows = (
            window_attention(g, (settings.window * settings.spatial_merge_size) ** 2)
            if settings.window
            else None
        )

    def block(self, index: int) -> None:
        vit_block(
            self._g,
            self.stream,
            f"{self._name}.blocks.{index}",
            self._blocks,
            self._layout,
            angles=self.angles,
            padding=self._padding,
            windows=self._windows if self._settings.has_windows(index) else None,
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
    """Output a row for each visual token: its embedding, followed by any DeepStack features."""
    total = width * len(features)
    g.output("features", g.reshape(g.op("Concat", *features, axis=2), -1, total), g.dtype, ["tokens", total])
