"""The config of a Llama-style decoder, alone or inside a vision model.

An absent value is the default of that model's class in transformers, so each subclass states its own sizes.
"""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation, DecoderConfig, DecoderNames
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.rope_settings import RopeSettings, gather_rope_settings
from foveal.manifest import Count

TEXT_MODEL_NAMES = DecoderNames(body="model", head="lm_head")

_Settings = TypeVar("_Settings", bound=BaseModel)
# A part of a config, such as vision_config. One that is absent or null has all of its defaults.
Section = Annotated[
    _Settings,
    BeforeValidator(lambda stated: {} if stated is None else stated),
    Field(default=None, validate_default=True),
]


class TextSettings(CheckpointSettings, ABC):
    default_theta: ClassVar[float]
    default_rotary_share: ClassVar[float | None] = None  # None if the family always rotates whole heads

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: PositiveInt | None
    head_dim: Count | None = None
    max_position_embeddings: PositiveInt
    hidden_act: Activation = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeSettings

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        context = config.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return config | {"rope_parameters": gather_rope_settings(config, cls.default_theta, context)}

    @model_validator(mode="after")
    def _runnable(self) -> "TextSettings":
        if self.head_size not in range(8, 1025, 8) or self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"{self.num_attention_heads} heads of size {self.head_size} share {self.kv_heads} key heads; "
                "the size must be a multiple of 8 up to 1,024, and the key heads must divide the heads"
            )
        share = self.rope_parameters.partial_rotary_factor
        if self.default_rotary_share is None and share not in (None, 1):
            raise ValueError(f"partial_rotary_factor is {share}, but this architecture rotates whole heads")
        if self.rotary_channels not in range(2, self.head_size + 1, 2):
            raise ValueError(
                f"partial_rotary_factor rotates {self.rotary_channels} channels of each head, "
                "but that must be a positive even number"
            )
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_channels(self) -> int:
        share = self.rope_parameters.partial_rotary_factor or self.default_rotary_share or 1
        return int(self.head_size * share)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @abstractmethod
    def decoder(self) -> DecoderConfig: ...

    def _decoder(self, *, qkv_bias: bool, output_bias: bool, mlp_bias: bool) -> DecoderConfig:
        return DecoderConfig(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            context=self.max_position_embeddings,
            activation=self.hidden_act,
            norm_eps=self.rms_norm_eps,
            rope=self.rope_parameters.rope(self.rotary_channels),
            tied_head=self.tie_word_embeddings,
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            mlp_bias=mlp_bias,
        )


class LlamaSettings(TextSettings):
    default_theta = 10_000.0

    model_type: Literal["llama"] = "llama"
    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def decoder(self) -> DecoderConfig:
        return self._decoder(
            qkv_bias=self.attention_bias, output_bias=self.attention_bias, mlp_bias=self.mlp_bias
        )


class Qwen2Settings(TextSettings):
    default_theta = 10_000.0

    vocab_size: PositiveInt = 151_936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: Literal[False] = False

    def decoder(self) -> DecoderConfig:
        return self._decoder(qkv_bias=True, output_bias=False, mlp_bias=False)
