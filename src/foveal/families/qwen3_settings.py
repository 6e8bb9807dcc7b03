"""The config of Qwen3's decoder, alone or inside a vision model."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import AliasChoices, PositiveInt, model_validator

from foveal.architecture import DecoderConfig, Experts
from foveal.families.checkpoint_settings import CheckpointSettings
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


EXPERT_COUNT = AliasChoices("num_experts", "num_local_experts")


class ExpertSettings(CheckpointSettings):
    """What a mixture adds to the dense decoder. A subclass gives the sizes their defaults."""

    num_experts: Count
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool

    @model_validator(mode="after")
    def _routable(self) -> Self:
        if not self.norm_topk_prob:
            raise ValueError("norm_topk_prob must be true, as the chosen experts' weights must add up to 1")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok is more than num_experts, {self.num_experts}")
        return self

    def with_experts(self, dense: DecoderConfig) -> DecoderConfig:
        step = self.decoder_sparse_step
        experts = Experts(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            layers=frozenset(range(step - 1, dense.layers, step)) - set(self.mlp_only_layers or ()),
        )
        return replace(dense, experts=experts)
