"""The vision encoder: Qwen's blocks, a convolution that joins each token's patches, and a gated MLP."""

from foveal.families.glm_ocr.config import VisionSettings
from foveal.families.qwen_tower.model import Tower, output_features
from foveal.families.qwen_tower.qwen_config import TOWER
from foveal.graph.builder import Graph, Value
from foveal.layers.activations import activate, gate
from foveal.layers.linear import Role, linear, product, stacked_linear
from foveal.layers.residual import layer_norm
from foveal.layers.tower import patch_by_patch

_MERGER_EPS = 1e-5
_MERGER_EXPANSION = 3  # transformers takes it from in_channels


def vision(g: Graph, settings: VisionSettings) -> None:
    tower = Tower(g, settings, TOWER)
    for index in range(settings.depth):
        tower.block(index)
    x = _downsample(g, tower.stream.rms_norm(f"{TOWER}.post_layernorm"), settings)
    output_features(g, [_merger(g, x, settings)], settings.out_hidden_size)


def _downsample(g: Graph, x: Value, settings: VisionSettings) -> Value:
    """[1, patches, width] to [1, tokens, output width]. A token's patches follow each other."""
    (width, _, output), merge = settings.widths, settings.spatial_merge_size
    kernel = g.tensors.take(f"{TOWER}.downsample.weight", output, width, merge, merge)
    bias = g.tensors.take(f"{TOWER}.downsample.bias", output)
    x = g.reshape(x, 1, -1, width * merge**2)
    return product(g, x, patch_by_patch(kernel, width), bias, Role.SENSITIVE)


def _merger(g: Graph, x: Value, settings: VisionSettings) -> Value:
    name, width = f"{TOWER}.merger", settings.out_hidden_size
    inner = _MERGER_EXPANSION * width
    x = linear(g, x, f"{name}.proj", width, width, bias=False, role=Role.SENSITIVE)
    x = activate(g, layer_norm(g, x, f"{name}.post_projection_norm", width, _MERGER_EPS), "gelu")
    both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    x = gate(
        g, stacked_linear(g, x, both, width, bias=False, role=Role.SENSITIVE), inner, settings.hidden_act
    )
    return linear(g, x, f"{name}.down_proj", inner, width, bias=False, role=Role.SENSITIVE)
