"""The vision encoder turns a clip of four frames, or one view of an image, into 64 visual tokens."""

import numpy as np

from foveal.families.videochat_flash.config import Settings
from foveal.families.videochat_flash.inputs import TOKENS_A_SIDE
from foveal.families.videochat_flash.merging import merge
from foveal.families.videochat_flash.towers import internvideo2, umt
from foveal.graph.builder import Graph
from foveal.graph.integers import length
from foveal.layers.activations import activate
from foveal.layers.linear import Role, linear

_PROJECTOR = "model.mm_projector.mlp"


def vision(g: Graph, settings: Settings) -> None:
    encoder, tower, output = settings.encoder, settings.tower(), settings.hidden_size
    pixels = g.input("pixel_values", np.float32, ["frames", 3, encoder.side, encoder.side])
    frames = length(g, pixels, "frames")
    encode = umt if encoder.is_umt else internvideo2
    x = encode(g, g.cast(pixels, g.dtype), frames, encoder, tower)  # [frames * patches, width]
    x = g.reshape(merge(g, x, frames, encoder.patches, tower.heads), 1, -1, tower.width)
    x = linear(g, x, f"{_PROJECTOR}.0", tower.width, output, bias=True, role=Role.SENSITIVE)
    x = linear(g, activate(g, x, "gelu"), f"{_PROJECTOR}.2", output, output, bias=True, role=Role.SENSITIVE)
    g.output("features", g.reshape(x, -1, output), g.dtype, [TOKENS_A_SIDE**2, output])
