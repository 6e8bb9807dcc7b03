"""The config of Qwen3's dense decoder, alone or inside a vision model."""

from dataclasses import replace
from typing import Literal

from foveal.architecture import DecoderConfig
from foveal.families.text_settings import Qwen2Settings
from foveal.manifest import Count


class Qwen3Settings(Qwen2Settings):
    """Qwen2's decoder, with a norm on each head's query and key in place of the biases."""

    model_type: Literal["qwen3"] = "qwen3"
    head_dim: Count | None = 128
    attention_bias: bool = False
    layer_types: list[Literal["full_attention"]] | None = None

    def decoder(self) -> DecoderConfig:
        biased = self.attention_bias
        return replace(self._decoder(qkv_bias=biased, output_bias=biased, mlp_bias=False), head_norms=True)
