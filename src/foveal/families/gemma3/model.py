"""The vision encoder: SigLIP, a mean over each square of patches, a norm and a projection."""

import numpy as np

from foveal.checkpoint.weight import Weight
from foveal.families.gemma3.config import PROJECTOR, TOWER, Settings
from foveal.families.siglip.model import siglip
from foveal.graph.builder import Graph
from foveal.layers.linear import Role, product
from foveal.layers.residual import rms_norm
from foveal.layers.tower import merge_patches, output_tile_features


def vision(g: Graph, settings: Settings) -> None:
    tower, pool, tokens = settings.vision_config, settings.pool, settings.mm_tokens_per_image
    width, text_width = tower.hidden_size, settings.text_config.hidden_size

    x = merge_patches(g, siglip(g, tower, TOWER), side=tower.patches_across, factor=pool, width=width)
    x = g.reshape(x, -1, tokens, pool**2, width)
    x = g.op("ReduceMean", x, g.constant([2], np.int64), keepdims=0)  # [tiles, tokens, width]
    x = rms_norm(g, x, f"{PROJECTOR}.mm_soft_emb_norm", width, tower.layer_norm_eps, gain_offset=1.0)

    stored = g.tensors.take(f"{PROJECTOR}.mm_input_projection_weight", width, text_width)
    transposed = Weight(stored.name, (text_width, width), lambda: iter([stored.whole().T.copy()]))
    output_tile_features(g, product(g, x, transposed, None, Role.SENSITIVE), tokens, text_width)
