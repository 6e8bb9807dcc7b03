"""The vision encoder: blocks with rotary positions and no biases, then a projector that joins patches."""

import numpy as np

from foveal.families.pixtral_tower.config import Settings, TowerSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate
from foveal.layers.linear import Role, linear, product
from foveal.layers.residual import Residual, rms_norm
from foveal.layers.rotary import angles
from foveal.layers.tower import patch_by_patch, patch_rows
from foveal.layers.tower_attention import padding_mask
from foveal.layers.tower_block import BlockLayout, vit_block

_BLOCK = BlockLayout(
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_output="attention.o_proj",
    mlp_norm="ffn_norm",
    mlp=("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
    rms_norms=True,
    qkv_bias=False,
    other_biases=False,
)


def vision(g: Graph, settings: Settings) -> None:
    width = settings.text_config.hidden_size
    x = _projector(g, _tower(g, settings.vision_config, settings.tower_name), settings)
    g.output("features", g.reshape(x, -1, width), g.dtype, ["tokens", width])


def _tower(g: Graph, settings: TowerSettings, name: str) -> Value:
    """[1, patches, width]"""
    blocks, width, patch = settings.blocks(), settings.hidden_size, settings.patch_size
    x = patch_rows(g, g.tensors.take(f"{name}.patch_conv.weight", width, 3, patch, patch), None)
    stream = Residual(g, rms_norm(g, x, f"{name}.ln_pre", width, blocks.norm_eps), width, blocks.norm_eps)
    rotation, padding = angles(g, "patch_positions", [1, "patches"], settings.rope()), padding_mask(g)
    for index in range(blocks.layers):
        block = f"{name}.transformer.layers.{index}"
        vit_block(g, stream, block, blocks, _BLOCK, angles=rotation, padding=padding)
    return stream.total()


def _projector(g: Graph, x: Value, settings: Settings) -> Value:
    """[1, patches, the tower's width] to [1, tokens, the decoder's width]."""
    name, joined, bias = (
        settings.projector_name,
        settings.spatial_merge_size**2,
        settings.multimodal_projector_bias,
    )
    width, text = settings.vision_config.hidden_size, settings.text_config
    x = rms_norm(g, x, f"{name}.norm", width, text.rms_norm_eps)
    x = g.op("Gather", x, g.input("token_patches", np.int32, ["tokens", joined]), axis=1)
    merger = g.tensors.take(f"{name}.patch_merger.merging_layer.weight", width, joined * width)
    x = product(g, g.reshape(x, 1, -1, joined * width), patch_by_patch(merger, width), None, Role.SENSITIVE)
    x = linear(g, x, f"{name}.linear_1", width, text.hidden_size, bias=bias, role=Role.SENSITIVE)
    x = activate(g, x, settings.projector_hidden_act)
    return linear(
        g, x, f"{name}.linear_2", text.hidden_size, text.hidden_size, bias=bias, role=Role.SENSITIVE
    )
