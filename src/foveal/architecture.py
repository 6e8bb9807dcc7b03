"""The numbers that define a model's shared parts, whatever its checkpoint calls them."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Channel pair i of a head turns by `frequencies[i]` times the position on axis `axes[i]`."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0

    @property
    def axis_count(self) -> int:
        return max(self.axes) + 1


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    activation: Activation
    norm_eps: float
    rope: Rope
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


@dataclass(frozen=True, kw_only=True)
class DecoderNames:
    """Where a checkpoint keeps its decoder."""

    body: str  # the parent of embed_tokens, layers and norm
    head: str


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    activation: Activation
    norm_eps: float
