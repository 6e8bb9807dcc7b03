"""The vision graph: a learned position table before the blocks, and DeepStack's mergers among them."""

import math

import numpy as np

from foveal.families.qwen3_vl.config import VisionSettings
from foveal.families.qwen_tower.model import Tower, output_features
from foveal.families.qwen_tower.qwen_config import TOWER
from foveal.graph.builder import Graph, Value


def vision(g: Graph, settings: VisionSettings) -> None:
    tower = Tower(g, settings, TOWER)
    tower.stream.add(_learned_positions(g, tower.positions, settings))
    deep: list[Value] = []
    for index in range(settings.depth):
        tower.block(index)
        if index in settings.deepstack_visual_indexes:
            deep.append(tower.merge(f"deepstack_merger_list.{len(deep)}", norm_joined=True))
    output_features(g, [tower.merge("merger"), *deep], settings.out_hidden_size)


def _learned_positions(g: Graph, positions: Value, settings: VisionSettings) -> Value:
    """The square table, stretched corner to corner over the grid: [1, patches, width]."""
    side, width = math.isqrt(settings.num_position_embeddings), settings.hidden_size
    # Channels go first, because on CUDA a Resize of the two middle axes gives wrong values.
    table = g.op("Transpose", g.parameter(f"{TOWER}.pos_embed.weight", side * side, width))
    table = g.reshape(table, 1, width, side, side)
    one = g.constant([1], np.int64)
    grid = g.op("Add", g.op("ReduceMax", g.reshape(positions, 2, -1), one, keepdims=0), one)
    sizes = g.op("Concat", g.constant([1, width], np.int64), grid, axis=0)
    table = g.op(
        "Resize", table, None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )
    table = g.op("Transpose", table, perm=[0, 2, 3, 1])
    return g.op("GatherND", table, g.op("Transpose", positions, perm=[1, 2, 0]), batch_dims=1)
