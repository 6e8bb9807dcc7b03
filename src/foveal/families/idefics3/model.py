"""The vision encoder: SigLIP, a pixel shuffle and a projector turn each tile into visual tokens."""

from foveal.families.idefics3.config import Settings
from foveal.graph.builder import Graph
from foveal.layers.linear import Role, linear
from foveal.layers.residual import Residual
from foveal.layers.tower import merge_patches, output_tile_features, patch_embedding, tile_pixels
from foveal.layers.tower_block import BlockLayout, vit_block

_BLOCK = BlockLayout(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp=("mlp.fc1", "mlp.fc2"),
)


def vision(g: Graph, settings: Settings) -> None:
    tower, name = settings.vision_config.tower(), "model.vision_model"
    side, patch = settings.vision_config.image_size, settings.vision_config.patch_size
    patches, factor, text_width = side // patch, settings.scale_factor, settings.text_config.hidden_size

    x = tile_pixels(g, side)
    x = patch_embedding(g, x, f"{name}.embeddings.patch_embedding", side=side, patch=patch, width=tower.width)
    stream = Residual(g, x, tower.width, tower.norm_eps)  # [tiles, patches², width]
    stream.add(g.parameter(f"{name}.embeddings.position_embedding.weight", patches**2, tower.width))
    for index in range(tower.layers):
        vit_block(g, stream, f"{name}.encoder.layers.{index}", tower, _BLOCK)
    x = stream.layer_norm(f"{name}.post_layernorm")

    x = merge_patches(g, x, side=patches, factor=factor, width=tower.width)
    projector = "model.connector.modality_projection.proj"
    x = linear(g, x, projector, tower.width * factor**2, text_width, bias=False, role=Role.SENSITIVE)
    output_tile_features(g, x, (patches // factor) ** 2, text_width)
