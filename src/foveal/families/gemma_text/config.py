"""The config of a Gemma decoder. An absent value is the default of its class in transformers."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from foveal.architecture import (
    Activation,
    AttentionForm,
    DecoderConfig,
    DecoderNames,
    Experts,
    LayerInputs,
    Multipliers,
    Rope,
    SharedKV,
    Windows,
)
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.rope_settings import plain_frequencies
from foveal.manifest import Count

LayerType = Literal["sliding_attention", "full_attention"]
SLIDING: LayerType = "sliding_attention"
FULL: LayerType = "full_attention"
HeadSize = Annotated[int, Field(ge=8, le=1024, multiple_of=8)]

# Gemma 3 was trained in bfloat16, and its residual stream is reported to reach ten times f16's largest value.
_GEMMA3_STREAM = 1 / 64


def decoder_names(body: str) -> DecoderNames:
    after = ("post_attention_layernorm", "post_feedforward_layernorm")
    return DecoderNames(body=body, head="lm_head", mlp_norm="pre_feedforward_layernorm", post_norms=after)


class _RopeSettings(CheckpointSettings):
    rope_type: Literal["default", "linear", "proportional"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat
    factor: PositiveFloat = 1.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0

    @model_validator(mode="after")
    def _rotates_whole_heads(self) -> Self:
        if self.rope_type != "proportional" and self.partial_rotary_factor != 1:
            raise ValueError(f"rope of type {self.rope_type} cannot have a partial_rotary_factor here")
        return self

    def rope(self, head_size: int) -> Rope:
        """A proportional one keeps the frequencies of a whole head, but its slowest pairs stand still."""
        frequencies = plain_frequencies(self.rope_theta, head_size)
        frequencies /= np.float32(1 if self.rope_type == "default" else self.factor)
        frequencies[int(self.partial_rotary_factor * head_size // 2) :] = 0
        return Rope(frequencies=tuple(frequencies.tolist()), axes=(0,) * len(frequencies))


class _Ropes(CheckpointSettings):
    sliding_attention: _RopeSettings
    full_attention: _RopeSettings


class _GemmaSettings(CheckpointSettings):
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: Count
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: HeadSize = 256
    hidden_activation: Activation = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: PositiveInt
    layer_types: tuple[LayerType, ...] | None = None
    final_logit_softcapping: PositiveFloat | None = None
    rope_parameters: _Ropes

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        if len(self.types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.types)} entries for {self.num_hidden_layers} layers")
        for kv_heads in (self.num_key_value_heads, self.full_heads()[0]):
            if self.num_attention_heads % kv_heads:
                raise ValueError(f"{self.num_attention_heads} heads cannot share {kv_heads} key heads evenly")
        return self

    @property
    def types(self) -> tuple[LayerType, ...]:
        return self.layer_types or self._full_every(6)

    def full_heads(self) -> tuple[int, int]:
        """The number and the size of the key heads in the layers that have no window."""
        return self.num_key_value_heads, self.head_dim

    def _full_every(self, period: int) -> tuple[LayerType, ...]:
        return tuple(SLIDING if (layer + 1) % period else FULL for layer in range(self.num_hidden_layers))

    def _decoder(self, score_scale: float) -> DecoderConfig:
        ropes, (kv_heads, head_size) = self.rope_parameters, self.full_heads()
        windowed = frozenset(layer for layer, kind in enumerate(self.types) if kind == SLIDING)
        form = AttentionForm(
            kv_heads=self.num_key_value_heads,
            head_size=self.head_dim,
            rope=ropes.sliding_attention.rope(self.head_dim),
            window=self.sliding_window,
        )
        return DecoderConfig(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            context=self.max_position_embeddings,
            activation=self.hidden_activation,
            norm_eps=self.rms_norm_eps,
            rope=ropes.full_attention.rope(head_size),
            tied_head=self.tie_word_embeddings,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            mlp_bias=False,
            head_norms=True,
            post_norms=True,
            multipliers=Multipliers(text_embedding=math.sqrt(self.hidden_size), attention=score_scale),
            windows=Windows(layers=windowed, form=form) if windowed else None,
            logit_cap=self.final_logit_softcapping,
        )


class Gemma3TextSettings(_GemmaSettings):
    vocab_size: PositiveInt = 262_208
    num_hidden_layers: Count = 26
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: None = None  # transformers would ignore a value, and vLLM would apply it
    use_bidirectional_attention: Literal[False] | None = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        """The first configs have two thetas, and a rope_scaling that is for the full layers alone."""
        try:
            stated = config.get("rope_parameters") or {}
            full = {"rope_theta": config.get("rope_theta", 1e6)} | (stated.get(FULL) or {})
            full |= config.get("rope_scaling") or {}
            sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | (stated.get(SLIDING) or {})
        except (AttributeError, TypeError) as error:
            raise ValueError("the rope settings should be objects") from error
        return config | {"rope_parameters": {FULL: full, SLIDING: sliding}}

    @property
    def types(self) -> tuple[LayerType, ...]:
        return self.layer_types or self._full_every(self.sliding_window_pattern)

    def decoder(self, *, sees: bool = True) -> DecoderConfig:
        decoder = self._decoder(self.query_pre_attn_scalar**-0.5)
        return replace(
            decoder,
            gain_offset=1.0,
            multipliers=replace(decoder.multipliers, stream=_GEMMA3_STREAM),
            two_way_layers=frozenset(range(self.num_hidden_layers) if sees else ()),
        )


class _LayerOverrides(CheckpointSettings):
    model_config = ConfigDict(extra="forbid")

    head_dim: HeadSize | None = None
    num_key_value_heads: Count | None = None


class Gemma4TextSettings(_GemmaSettings):
    _ROPES: ClassVar[dict[str, Any]] = {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }

    vocab_size: PositiveInt = 262_144
    num_hidden_layers: Count = 30
    sliding_window: PositiveInt = 512
    pad_token_id: NonNegativeInt = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[NonNegativeInt, _LayerOverrides] | None = None  # replaces the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: PositiveInt = 262_144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_rope(cls, config: Any) -> Any:
        is_absent = isinstance(config, dict) and config.get("rope_parameters") is None
        return config | {"rope_parameters": cls._ROPES} if is_absent else config

    @model_validator(mode="after")
    def _has_whole_parts(self) -> Self:
        self._shared_kv(), self._experts()
        rows = self.vocab_size_per_layer_input
        if self.hidden_size_per_layer_input and not self.pad_token_id < self.vocab_size <= rows:
            raise ValueError(
                "vocab_size_per_layer_input must cover the vocabulary, which must include the pad token"
            )
        return self

    @property
    def types(self) -> tuple[LayerType, ...]:
        """As in transformers, the last layer is full whatever the config says."""
        return (*super().types[:-1], FULL)

    def full_heads(self) -> tuple[int, int]:
        usual = (self.num_key_value_heads, self.head_dim)
        if "per_layer_config" not in self.model_fields_set:
            return (self.attention_k_eq_v and self.num_global_key_value_heads) or usual[
                0
            ], self.global_head_dim
        found: dict[LayerType, set[tuple[int, int]]] = {SLIDING: {usual}, FULL: set()}
        for layer, kind in enumerate(self.types):
            own = (self.per_layer_config or {}).get(layer, _LayerOverrides())
            found[kind].add((own.num_key_value_heads or usual[0], own.head_dim or usual[1]))
        if any(len(each) > 1 for each in found.values()):
            raise ValueError(
                "per_layer_config may change only the full-attention layers, and must change them all alike"
            )
        return found[FULL].pop()

    def decoder(self, *, sees: bool = True) -> DecoderConfig:
        decoder, layer_inputs = self._decoder(score_scale=1.0), None
        if width := self.hidden_size_per_layer_input:
            rows = self.vocab_size_per_layer_input
            layer_inputs = LayerInputs(width=width, vocabulary=rows, visual_token=self.pad_token_id)
        is_two_way = sees and self.use_bidirectional_attention == "vision"
        return replace(
            decoder,
            value_norm=True,
            value_is_key=self.attention_k_eq_v,
            layer_scalars=True,
            layer_inputs=layer_inputs,
            shared_kv=self._shared_kv(),
            experts=self._experts(),
            two_way_layers=decoder.windows.layers if decoder.windows and is_two_way else frozenset(),
        )

    def _shared_kv(self) -> SharedKV | None:
        """Each of the last layers reads the cache of the last earlier layer of its own type."""
        if not self.num_kv_shared_layers:
            return None
        first = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        last_of = {kind: layer for layer, kind in enumerate(self.types[:first])}
        if last_of.keys() != set(self.types):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no KV cache to share")
        sources = {layer: last_of[self.types[layer]] for layer in range(first, self.num_hidden_layers)}
        return SharedKV(sources=sources, mlp_width=self.intermediate_size * (1 + self.use_double_wide_mlp))

    def _experts(self) -> Experts | None:
        if not self.enable_moe_block:
            return None
        count, chosen, width = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and chosen and width) or chosen > count:
            raise ValueError(
                "enable_moe_block needs moe_intermediate_size, and top_k_experts up to num_experts"
            )
        layers = frozenset(range(self.num_hidden_layers))
        return Experts(count=count, chosen=chosen, width=width, layers=layers, beside_mlp=True)


class UnifiedTextSettings(Gemma4TextSettings):
    """The decoder of the Gemma 4 that has no vision encoder."""

    max_position_embeddings: PositiveInt = 262_144
    sliding_window: PositiveInt = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False
