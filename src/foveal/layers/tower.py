"""The parts of a vision transformer."""

from collections.abc import Sequence

import numpy as np

from foveal.architecture import TowerConfig
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count
from foveal.layers.activations import activate, gate
from foveal.layers.linear import Role, linear, product, stacked_linear
from foveal.layers.residual import Residual
from foveal.layers.tower_attention import full_attention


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
    # In two steps, as an accelerator takes no six axes.
    strips = g.op("Transpose", g.reshape(pixels, -1, 3, count, patch * count * patch), perm=[0, 2, 1, 3])
    x = g.op("Transpose", g.reshape(strips, -1, 3 * patch, count, patch), perm=[0, 2, 1, 3])
    x = g.reshape(x, 1, -1, 3 * patch * patch)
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


def stretched_table(g: Graph, name: str, side: int, width: int, positions: Value | None) -> Value:
    """A square table of learned positions, stretched corner to corner over the grid: [1, patches, width]."""
    table = g.parameter(name, side * side, width)
    if positions is None:  # the host gives each patch's four nearest rows, and their shares
        g.settings["table_side"] = side
        corners = g.op("Gather", table, g.input("table_rows", np.int32, ["patches", 4]))
        mixed = g.op("MatMul", g.input("table_shares", g.dtype, ["patches", 1, 4]), corners)
        return g.reshape(mixed, 1, -1, width)
    # Channels go first, because on CUDA a Resize of the two middle axes gives wrong values.
    table = g.reshape(g.op("Transpose", table), 1, width, side, side)
    one = g.constant([1], np.int64)
    grid = g.op("Add", g.op("ReduceMax", g.reshape(positions, 2, -1), one, keepdims=0), one)
    sizes = g.op("Concat", g.constant([1, width], np.int64), grid, axis=0)
    table = g.op(
        "Resize", table, None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )
    table = g.op("Transpose", table, perm=[0, 2, 3, 1])
    return g.op("GatherND", table, g.op("Transpose", positions, perm=[1, 2, 0]), batch_dims=1)


def add_rows(g: Graph, base: Value, rows: Value, places: Value, count: Count) -> Value:
    """`base` [count, width], with each of `rows` added at its place. `places` is [len(rows), 1]."""
    if isinstance(count, int):  # QNN has no scatter that adds
        marks = g.op("Equal", g.reshape(places, 1, -1), g.constant(np.arange(count)[:, None], np.int64))
        return g.op("Add", base, g.op("MatMul", g.cast(marks, np.float32), rows))
    return g.op("ScatterElements", base, g.op("Expand", places, g.op("Shape", rows)), rows, reduction="add")
