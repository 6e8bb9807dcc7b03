"""The vision encoder: SigLIP, a pixel shuffle and a projector turn each tile into visual tokens."""

from foveal.families.idefics3.config import Settings
from foveal.families.siglip.model import siglip
from foveal.graph.builder import Graph
from foveal.layers.linear import Role, linear
from foveal.layers.tower import merge_patches, output_tile_features


def vision(g: Graph, settings: Settings) -> None:
    width, patches = settings.vision_config.hidden_size, settings.vision_config.patches_across
    factor, text_width = settings.scale_factor, settings.text_config.hidden_size

    x = siglip(g, settings.vision_config, "model.vision_model")
    x = merge_patches(g, x, side=patches, factor=factor, width=width)
    projector = "model.connector.modality_projection.proj"
    x = linear(g, x, projector, width * factor**2, text_width, bias=False, role=Role.SENSITIVE)
    output_tile_features(g, x, (patches // factor) ** 2, text_width)
