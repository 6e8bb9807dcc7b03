"""The parts of a vision encoder that come before and after its transformer blocks."""

import numpy as np

from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Count
from foveal.layers.linear import Role, product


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
