"""onnxruntime-genai gives a grid, so a graph works out from it what `PatchInputs` does on the host."""

from functools import partial

import numpy as np

from foveal.families.genai import PAD, START, GenaiVision, pixel_steps
from foveal.families.qwen_tower.inputs import PatchInputs
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import Integers


def vision(inputs: PatchInputs, kind: str, tokens_per_second: float = 2.0) -> GenaiVision:
    image, video = inputs.image, inputs.placeholder("video")
    patches = {"patch_size": inputs.patch, "merge_size": inputs.merge}
    areas = {"min_pixels": image.min_pixels, "max_pixels": image.max_pixels}
    return GenaiVision(
        type=kind,
        settings={
            "inputs": {"pixel_values": "pixel_values", "image_grid_thw": "image_grid_thw"},
            "patch_size": inputs.patch,
            "spatial_merge_size": inputs.merge,
            "tokens_per_second": tokens_per_second,
            "window_size": (inputs.window or 0) * inputs.unit,
        },
        steps=[
            *pixel_steps(image, smart_resize=1, **areas, **patches),
            ("PatchImage", patches | {"temporal_patch_size": inputs.frames}),
        ],
        feeds=partial(_feeds, inputs=inputs),
        visual_tokens=(PAD, video),
        named_tokens={"image_token_id": PAD, "video_token_id": video, "vision_start_token_id": START},
    )


def _feeds(g: Graph, inputs: PatchInputs) -> dict[str, Value]:
    merge, values = inputs.merge, 3 * inputs.frames * inputs.patch**2
    pixels = g.input("pixel_values", np.float32, ["all_patches", values])
    grid = Integers(g, g.input("image_grid_thw", np.int64, [1, 3]))[0]  # the fixed 1 asks for single images
    count, down, across = grid[1] * grid[2], grid[1] // merge, grid[2] // merge
    shape = g.op("Concat", grid[0].reshape(1), count.reshape(1), g.constant([values], np.int64), axis=0)

    patch = count.range()
    token, inside = patch // merge**2, patch % merge**2
    row, column = token // across, token % across
    positions = (row * merge + inside // merge, column * merge + inside % merge)
    feeds = {
        "pixel_values": g.op("Reshape", pixels, shape),
        "patch_positions": g.op("Concat", *(each.reshape(1, 1, -1) for each in positions), axis=0),
    }
    if (side := inputs.window) is None:
        return feeds

    capacity, in_a_row = (side * merge) ** 2, (across + (side - 1)) // side
    windows, window = (down + (side - 1)) // side * in_a_row, row // side * in_a_row + column // side
    width = (across - column // side * side).op("Min", side)  # the last of a row can be narrower
    places = window * capacity + (row % side * width + column % side) * merge**2 + inside
    rows = ((windows * capacity).range() * 0).op("ScatterElements", places, patch)
    ones = (patch * 0 + 1).value
    lengths = g.op("ScatterElements", (windows.range() * 0).value, window.value, ones, reduction="add")
    return feeds | {
        "window_rows": rows.reshape(-1, capacity),
        "window_lengths": g.cast(lengths, np.int32),
        "window_places": places.reshape(1, -1),
    }
