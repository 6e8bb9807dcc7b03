"""The vision encoder: learned position embeddings, then blocks with DeepStack's mergers between them."""

import math

from foveal.families.qwen_tower.model import Tower, output_features
from foveal.families.qwen_tower.qwen3_config import VisionSettings
from foveal.families.qwen_tower.qwen_config import TOWER
from foveal.graph.builder import Graph, Value
from foveal.layers.tower import stretched_table


def vision(g: Graph, settings: VisionSettings) -> None:
    tower = Tower(g, settings, TOWER)
    side, name = math.isqrt(settings.num_position_embeddings), f"{TOWER}.pos_embed.weight"
    tower.stream.add(stretched_table(g, name, side, settings.hidden_size, tower.angles.positions))
    deep: list[Value] = []
    for index in range(settings.depth):
        tower.block(index)
        if index in settings.deepstack_visual_indexes:
            deep.append(tower.merge(f"deepstack_merger_list.{len(deep)}", norm_joined=True))
    output_features(g, [tower.merge("merger"), *deep], settings.out_hidden_size)
