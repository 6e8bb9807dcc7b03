"""SigLIP's settings. An absent value takes the default of its class in transformers."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from foveal.architecture import Activation, TowerConfig
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.manifest import Count


class SiglipSettings(CheckpointSettings):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: PositiveInt = 16
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size

    def tower(self) -> TowerConfig:
        return TowerConfig(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            activation=self.hidden_act,
            norm_eps=self.layer_norm_eps,
        )
