"""Qwen3.5, 3.6 and 3.8, dense and mixture-of-experts: Qwen3-VL's vision encoder, before a decoder in which
most layers have Gated DeltaNet in place of attention.

An absent setting takes the default of its class in transformers.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from foveal.architecture import DecoderConfig, DeltaNet, Experts
from foveal.families.family import Blueprint, Family, TextForm
from foveal.families.qwen_tower.qwen3_config import InterleavedSettings, VisionSettings, blueprint_of
from foveal.families.qwen_tower.qwen_config import COLQWEN, NAMES, NAMING, Settings
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
from foveal.families.retrievers import check_causal, is_projected
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.families.genai import GenaiVision

_DRAFT_HEAD = "mtp."  # it only proposes tokens for speculative decoding, and transformers ignores it too
_COLQWEN3_5 = replace(COLQWEN, query_prefix="", in_transformers=False)
_TEXT = TextForm(
    stops=("<|im_end|>",),  # config.json names only <|endoftext|>
    # Unlike Qwen2's rule, this one keeps combining marks with their letters.
    split_rule=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
)


class PlainVisionSettings(VisionSettings):
    """Qwen3-VL's vision encoder without DeepStack."""

    deepstack_visual_indexes: tuple[()] = ()


class DenseSettings(InterleavedSettings):
    default_theta = 10_000.0
    default_sections = (11, 11, 10)
    default_rotary_share = 0.25

    vocab_size: PositiveInt = 248_320
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12_288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=16)
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # Any other value of these would describe a different model.
    hidden_act: Literal["silu"] = "silu"
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "silu"
    mlp_only_layers: tuple[()] | None = None

    @property
    def recurrent_layers(self) -> frozenset[int]:
        if self.layer_types is None:
            layers = range(self.num_hidden_layers)
            return frozenset(index for index in layers if (index + 1) % self.full_attention_interval)
        return frozenset(index for index, kind in enumerate(self.layer_types) if kind == "linear_attention")

    @model_validator(mode="after")
    def _hybrid(self) -> "DenseSettings":
        layers = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} layers, but there are {layers}")
        if not 0 < len(self.recurrent_layers) < layers:
            raise ValueError("layer_types must have both linear_attention and full_attention layers")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.rope_parameters.mrope_interleaved is False:
            raise ValueError("mrope_interleaved is false, but this model always interleaves its rotary axes")
        return self

    def decoder(self) -> DecoderConfig:
        delta_net = DeltaNet(
            layers=self.recurrent_layers,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        plain = self._decoder(qkv_bias=self.attention_bias, output_bias=self.attention_bias, mlp_bias=False)
        return replace(plain, head_norms=True, gain_offset=1.0, attention_gate=True, delta_net=delta_net)


class MixtureSettings(DenseSettings):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: Count = Field(256, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: Literal[True] = True

    def decoder(self) -> DecoderConfig:
        experts = Experts(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            layers=frozenset(range(self.num_hidden_layers)),
            shared_width=self.shared_expert_intermediate_size,
        )
        # No layer has a plain MLP, so its width is that of the experts that one token runs.
        active = experts.chosen * experts.width + experts.shared_width
        return replace(super().decoder(), experts=experts, mlp_width=active)


def read(checkpoint: "Checkpoint") -> Blueprint:
    kind: type[Settings[Any, PlainVisionSettings]] = (
        Settings[MixtureSettings, PlainVisionSettings]
        if _is_mixture(checkpoint)
        else Settings[DenseSettings, PlainVisionSettings]
    )
    if is_projected(checkpoint, _COLQWEN3_5):
        check_causal(checkpoint, must_say=True)
    blueprint = blueprint_of(checkpoint, checkpoint.settings(kind))
    return replace(blueprint, naming=replace(NAMING, skipped=(_DRAFT_HEAD,)), text=_TEXT)


def read_text_model(checkpoint: "Checkpoint") -> Blueprint:
    """The decoder alone. Text has the same position on all three axes, so one axis serves."""
    settings = checkpoint.settings(MixtureSettings if _is_mixture(checkpoint) else DenseSettings)
    naming = replace(NAMING, skipped=(_DRAFT_HEAD, "visual."))
    return Blueprint(settings.decoder(), NAMES, naming=naming, text=_TEXT)


def _is_mixture(checkpoint: "Checkpoint") -> bool:
    return "_moe" in checkpoint.json("config.json")["model_type"]


def genai(inputs: StampedInputs) -> "GenaiVision":
    from foveal.families.qwen_tower.genai import vision  # needed only to compile

    return vision(inputs, "qwen3_5")


FAMILY = Family(
    "qwen3_5",
    ("qwen3_5", "qwen3_5_moe"),
    read,
    StampedInputs,
    genai=genai,
    genai_text_type="qwen3_5_text",
    retriever=_COLQWEN3_5,
)
TEXT_FAMILY = Family(
    "qwen3_5_text", ("qwen3_5_text", "qwen3_5_moe_text"), read_text_model, genai_text_type="qwen3_5_text"
)
