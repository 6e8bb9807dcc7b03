"""The numbers that define a model's shared parts, and where a checkpoint keeps their tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Channel pair i of a head turns by `frequencies[i]` times the position on axis `axes[i]`."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0
    # Each length to the frequencies that a longer prompt takes instead, for its answer too (dynamic NTK).
    longer: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    logn: int | None = None  # past this many tokens, query n is scaled by the logarithm of n to this base

    @property
    def axis_count(self) -> int:
        return max(self.axes) + 1


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # by each token
    width: int  # inside one expert
    layers: frozenset[int]  # the other layers have one plain MLP


@dataclass(frozen=True, kw_only=True)
class Multipliers:
    embedding: float = 1.0  # of every input, visual ones too
    attention: float | None = None  # of the scores, in place of one over the root of the head size
    residual: float = 1.0  # of what each sublayer adds
    logits: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Drop:
    """A place in the decoder past which only some of a prompt's visual tokens go on (HiCo)."""

    layer: int  # the first that sees fewer
    share: float  # that is kept, of the medium's original count
    by_attention: bool  # those that the prompt's last token attends to most, or else evenly spaced ones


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
    tied_head: bool | None  # None: tied unless a head is stored
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool = False  # on each head's query and key, before the rotation
    post_norms: bool | None = False  # on each sublayer's output; None: if they are stored
    multipliers: Multipliers = Multipliers()
    experts: Experts | None = None
    additions: int = 0  # further visual features, of which number k is added after layer k (DeepStack)
    drops: tuple[Drop, ...] = ()

    @property
    def attention_scale(self) -> float:
        return self.multipliers.attention or math.pow(self.head_size, -0.5)

    @property
    def has_experts(self) -> bool:
        return self.experts is not None

    @property
    def rope_steps(self) -> tuple[int, ...]:
        return tuple(self.rope.longer)


@dataclass(frozen=True, kw_only=True)
class DecoderNames:
    """Where a checkpoint keeps its decoder. The defaults are Llama's."""

    body: str
    head: str
    # Inside the body:
    embeddings: str = "embed_tokens"
    layers: str = "layers"
    norm: str = "norm"
    # Inside a layer:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    # Inside its attention and its MLP:
    fused_qkv: str | None = None  # one tensor in place of q_proj, k_proj and v_proj
    output: str = "o_proj"
    mlp: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def table(self) -> str:
        return f"{self.body}.{self.embeddings}.weight"

    def layer(self, index: int) -> str:
        return f"{self.body}.{self.layers}.{index}"


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints spell their tensors."""

    prefixes: Mapping[str, str] = field(default_factory=dict)  # each to the family's own; the longest wins
    skipped: tuple[str, ...] = ()  # parts of the names of tensors that are left out on purpose

    def own(self, name: str) -> str:
        known = [*self.prefixes, *self.prefixes.values()]
        prefix = max(filter(name.startswith, known), key=len, default="")
        return self.prefixes.get(prefix, prefix) + name.removeprefix(prefix)

    def skips(self, name: str) -> bool:
        return any(part in name for part in self.skipped)


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    activation: Activation
    norm_eps: float
    gated: bool = False  # the MLP has a gate beside its first layer
