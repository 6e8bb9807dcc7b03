"""The vision encoder: Qwen2.5-VL's, followed by a linear projector."""

from foveal.families.hyperclovax.config import Settings
from foveal.families.qwen_tower.model import output_features, whole_tower
from foveal.graph.builder import Graph
from foveal.layers.linear import Role, linear


def vision(g: Graph, settings: Settings) -> None:
    tower, width = settings.vision_config, settings.text_config.hidden_size
    x = whole_tower(g, tower, "model.vision_model")  # [1, tokens, out_hidden_size]
    x = linear(g, x, "model.projector", tower.out_hidden_size, width, bias=True, role=Role.SENSITIVE)
    output_features(g, [x], width)
