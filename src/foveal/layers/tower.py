"""The parts of a vision transformer."""

from collections.abc import Sequence

import numpy as np

from foveal.architecture import TowerConfig
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate, gate
from foveal.layers.attention import full_attention
from foveal.layers.linear import Role, linear, product, stacked_linear
from foveal.layers.residual import Residual


def patch_embedding(
    g: Graph,
    pixels: Value,
    name: str,
    *,
    side: int,
    patch: int,
    width: int,
    bias: bool = True,
    timed: bool = False,
) -> Value:
    """A convolution whose stride is its kernel: [frames, 3, side, side] to [1, frames * patches, width].

    Patches go row by row. A `timed` kernel is stored with an axis for its one frame.
    """
    count = side // patch
    if side % patch:  # the convolution never reaches the last few rows and columns
        bounds = ([0, 0], [count * patch] * 2, [2, 3])
        pixels = g.op("Slice", pixels, *(g.constant(each, np.int64) for each in bounds))
    x = g.reshape(pixels, -1, 3, count, patch, count, patch)
    x = g.reshape(g.op("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), 1, -1, 3 * patch * patch)
    kernel = (1, patch, patch) if timed else (patch, patch)
    weight = g.tensors.take(f"{name}.weight", width, 3, *kernel).as_matrix()
    return product(g, x, weight, g.tensors.take(f"{name}.bias", width) if bias else None, Role.EXACT)


def encoder_block(g: Graph, stream: Residual, name: str, config: TowerConfig) -> None:
    """A pre-norm block, with CLIP's and SigLIP's names."""
    width = config.width
    x = stream.layer_norm(f"{name}.layer_norm1")
    outputs = {f"{name}.self_attn.{part}_proj": width for part in "qkv"}
    qkv = stacked_linear(g, x, outputs, width, bias=True, role=Role.TOWER)
    query, key, value = g.split(qkv, width, width, width)
    x = full_attention(g, query, key, value, config.heads)
    stream.add(linear(g, x, f"{name}.self_attn.out_proj", width, width, bias=True, role=Role.TOWER_UNEVEN))

    stream.add(
        mlp(g, stream.layer_norm(f"{name}.layer_norm2"), [f"{name}.mlp.fc1", f"{name}.mlp.fc2"], config)
    )


def mlp(g: Graph, x: Value, names: Sequence[str], config: TowerConfig) -> Value:
    """`names` are the layer in and the layer out. A gated MLP has its gate before them."""
    *first, last = names
    width, inner = config.width, config.mlp_width
    x = stacked_linear(g, x, dict.fromkeys(first, inner), width, bias=True, role=Role.TOWER)
    x = gate(g, x, inner, config.activation) if config.gated else activate(g, x, config.activation)
    return linear(g, x, last, inner, width, bias=True, role=Role.TOWER_UNEVEN)


def merge_patches(g: Graph, x: Value, *, side: int, factor: int, width: int) -> Value:
    """Join each square of patches: [1, side², width] to [1, (side / factor)², width * factor²]."""
    count = side // factor
    x = g.op("Transpose", g.reshape(x, count, factor, count, factor * width), perm=[0, 2, 1, 3])
    return g.reshape(x, 1, count * count, width * factor * factor)
