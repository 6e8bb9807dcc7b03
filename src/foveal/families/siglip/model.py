"""SigLIP's graph, without the head that pools a whole picture into one vector."""

from foveal.families.siglip.config import SiglipSettings
from foveal.graph.builder import Graph, Value
from foveal.layers.residual import Residual
from foveal.layers.tower import patch_embedding, tile_pixels
from foveal.layers.tower_block import BlockLayout, vit_block

_BLOCK = BlockLayout(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp=("mlp.fc1", "mlp.fc2"),
)


def siglip(g: Graph, settings: SiglipSettings, name: str) -> Value:
    """Declare an input of square tiles, and encode it as [tiles, patches, width]."""
    tower, side, patch = settings.tower(), settings.image_size, settings.patch_size
    x = tile_pixels(g, side)
    x = patch_embedding(g, x, f"{name}.embeddings.patch_embedding", side=side, patch=patch, width=tower.width)
    stream = Residual(g, x, tower.width, tower.norm_eps)
    table = f"{name}.embeddings.position_embedding.weight"
    stream.add(g.parameter(table, settings.patches_across**2, tower.width))
    for index in range(tower.layers):
        vit_block(g, stream, f"{name}.encoder.layers.{index}", tower, _BLOCK)
    return stream.layer_norm(f"{name}.post_layernorm")
