"""The parts of a vision encoder that come before and after its transformer blocks."""

import numpy as np

from foveal.checkpoint.weight import Weight
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count, sizes, vector
from foveal.layers.linear import Role, product


def _batches_tiles(g: Graph) -> bool:
    """Only a GPU gains from batches. On a CPU, some int8 products share one scale over their whole input."""
    return g.form == "cuda"


def tile_pixels(g: Graph, side: int) -> Value:
    """The input of a vision encoder that takes independent square tiles: [tiles, 3, side, side].

    The runtime stacks several tiles when the first axis is named "tiles". Otherwise that axis is 1.
    """
    shape: list[int | str] = ["tiles" if _batches_tiles(g) else 1, 3, side, side]
    return g.cast(g.input("pixel_values", np.float32, shape), g.dtype)


def repeat_for_tiles(g: Graph, shared: Value, batch: Value) -> Value:
    """Repeat `shared` [1, rows, width] once for each tile along the first axis of `batch`."""
    if not _batches_tiles(g):
        return shared
    shape = g.op("Concat", vector(g, sizes(g, batch)[0]), g.constant([1, 1], np.int64), axis=0)
    return g.op("Expand", shared, shape)


def output_tile_features(g: Graph, x: Value, tokens: int, width: int) -> None:
    """Output `x` [tiles, tokens, width] as `features` [tiles * tokens, width], one tile after another."""
    rows = "tokens" if _batches_tiles(g) else tokens
    g.output("features", g.reshape(x, -1, width), g.dtype, [rows, width])


def patch_embedding(
    g: Graph,
    pixels: Value,
    name: str,
    *,
    side: int,
    patch: int,
    width: int,
    bias: bool = True,
    clip: bool = False,
) -> Value:
    """A convolution whose stride equals its kernel size: [tiles, 3, side, side] to [tiles, patches, width].

    Patches are in row-major order. With `clip`, the first axis holds the frames of one clip, the kernel is
    stored with a time axis of length 1, and the result is one sequence: [1, frames * patches, width].
    """
    count = side // patch
    if side % patch:  # the convolution never reaches the last few rows and columns
        bounds = ([0, 0], [count * patch] * 2, [2, 3])
        pixels = g.op("Slice", pixels, *(g.constant(each, np.int64) for each in bounds))
    # This takes two transposes, because accelerators do not support tensors with six axes.
    strips = g.op("Transpose", g.reshape(pixels, -1, 3, count, patch * count * patch), perm=[0, 2, 1, 3])
    x = g.op("Transpose", g.reshape(strips, -1, 3 * patch, count, patch), perm=[0, 2, 1, 3])
    x = g.reshape(x, *((1, -1) if clip else (-1, count * count)), 3 * patch * patch)
    if _batches_tiles(g) and not clip:  # ONNX Runtime fuses a residual with its norm only if it knows shapes
        g.annotate(x, g.dtype, ["tiles", count * count, 3 * patch * patch])
    kernel = (1, patch, patch) if clip else (patch, patch)
    weight = g.tensors.take(f"{name}.weight", width, 3, *kernel).as_matrix()
    return product(g, x, weight, g.tensors.take(f"{name}.bias", width) if bias else None, Role.EXACT)


def patch_pixels(g: Graph, row: int) -> Value:
    """Declare an input of any number of flattened patches: [1, patches, row]."""
    return g.reshape(g.cast(g.input("pixel_values", np.float32, ["patches", row]), g.dtype), 1, -1, row)


def patch_rows(g: Graph, kernel: Weight, bias: Weight | None) -> Value:
    """Declare that input, and embed its patches: [1, patches, width]."""
    weight = kernel.as_matrix()
    return product(g, patch_pixels(g, weight.shape[1]), weight, bias, Role.EXACT)


def patch_by_patch(weight: Weight, width: int) -> Weight:
    """The matrix for patches of `width` that lie end to end, from one whose inputs go channel by channel."""
    return weight.as_matrix().map(
        lambda rows: rows.reshape(len(rows), width, -1).swapaxes(1, 2).reshape(rows.shape)
    )


def merge_patches(g: Graph, x: Value, *, side: int, factor: int, width: int) -> Value:
    """Pixel shuffle: [tiles, side², width] to [tiles, (side / factor)², width * factor²]."""
    count = side // factor
    x = g.op("Transpose", g.reshape(x, -1, factor, count, factor * width), perm=[0, 2, 1, 3])
    return g.reshape(x, -1, count * count, width * factor * factor)


def stretched_table(g: Graph, name: str, side: int, width: int, positions: Value | None) -> Value:
    """Learned position embeddings, interpolated bilinearly from a square to the grid: [1, patches, width]."""
    table = g.parameter(name, side * side, width)
    if positions is None:  # the host gives each patch's four nearest embeddings and their weights
        g.settings["table_side"] = side
        corners = g.op("Gather", table, g.input("table_rows", np.int32, ["patches", 4]))
        mixed = g.op("MatMul", g.input("table_shares", g.dtype, ["patches", 1, 4]), corners)
        return g.reshape(mixed, 1, -1, width)
    # Channels go first, because on CUDA a Resize of the two middle axes gives wrong values.
    table = g.reshape(g.op("Transpose", table), 1, width, side, side)
    one = g.constant([1], np.int64)
    grid = g.op("Add", g.op("ReduceMax", g.reshape(positions, 2, -1), one, keepdims=0), one)
    shape = g.op("Concat", g.constant([1, width], np.int64), grid, axis=0)
    table = g.op(
        "Resize", table, None, None, shape, mode="linear", coordinate_transformation_mode="align_corners"
    )
    table = g.op("Transpose", table, perm=[0, 2, 3, 1])
    return g.op("GatherND", table, g.op("Transpose", positions, perm=[1, 2, 0]), batch_dims=1)


def add_rows(g: Graph, base: Value, rows: Value, places: Value, count: Count) -> Value:
    """Scatter-add: add each of `rows` to the row of `base` [count, width] that `places` [rows, 1] names."""
    if isinstance(count, int):  # fixed shapes may run on QNN, which has no scatter-add
        one_hot = g.op("Equal", g.reshape(places, 1, -1), g.constant(np.arange(count)[:, None], np.int64))
        return g.op("Add", base, g.op("MatMul", g.cast(one_hot, np.float32), rows))
    return g.op("ScatterElements", base, g.op("Expand", places, g.op("Shape", rows)), rows, reduction="add")
