"""The numbers that define a model's shared parts, and where a checkpoint keeps their tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu"]

# The two tensors of a Gated DeltaNet layer's state, by the names that onnxruntime-genai gives them.
CONV_STATE, MATRIX_STATE = "conv_state", "recurrent_state"


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """The query at position p is multiplied by 1 + `rate` * ln(1 + floor(p / `period`))."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Channel pair i of a head rotates by `frequencies[i]` times the position on axis `axes[i]`.

    If there are fewer pairs than half the head size, the head's last channels do not rotate.
    """

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0
    # Dynamic NTK: a prompt longer than a key uses that key's frequencies, and so does its answer.
    longer: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    logn: int | None = None  # past this many tokens, query n is scaled by the logarithm of n to this base
    growth: QueryGrowth | None = None

    @property
    def scales_queries(self) -> bool:
        return self.logn is not None or self.growth is not None

    @property
    def axis_count(self) -> int:
        return max(self.axes) + 1

    @property
    def channels(self) -> int:
        """The number of channels of each head that rotate."""
        return 2 * len(self.frequencies)


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # the number of experts that each token runs
    width: int  # the hidden width of one expert
    layers: frozenset[int]  # the other layers have one plain MLP
    shared_width: int = 0  # the hidden width of an extra expert that every token runs, or 0
    beside_mlp: bool = False  # the layers keep their plain MLP too, and each of the two has norms of its own


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The sizes of Gated DeltaNet, a recurrent mixer that keeps a matrix for each value head."""

    layers: frozenset[int]  # the other layers have attention
    key_heads: int  # there are as many query heads
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution over tokens that comes before the recurrence

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The width of the convolution: a token's queries, keys and values."""
        return 2 * self.key_width + self.value_width

    @property
    def conv_state_shape(self) -> tuple[int, ...]:
        """The convolution's inputs at the last few tokens."""
        return self.channels, self.taps - 1

    @property
    def matrix_state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_size, self.value_size


@dataclass(frozen=True, kw_only=True)
class AttentionForm:
    """What can differ between the attention of one layer and that of another."""

    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None  # a query sees only this many keys, its own included
    value_is_key: bool = False  # there is no value projection, and the key's output serves for both


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Sliding-window attention."""

    layers: frozenset[int]  # the other layers see the whole context
    form: AttentionForm


@dataclass(frozen=True, kw_only=True)
class SharedKV:
    """The decoder's last layers have no keys and values of their own."""

    sources: Mapping[int, int]  # for each of them, the earlier layer whose KV cache it reads
    mlp_width: int  # in those layers


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Per-layer embeddings: a second table gives each token a short vector for every layer."""

    width: int  # of one layer's vector
    vocabulary: int
    visual_token: int  # the id whose vectors every visual token gets


@dataclass(frozen=True, kw_only=True)
class Multipliers:
    embedding: float = 1.0  # scales every input, including visual ones
    text_embedding: float = 1.0  # scales the embeddings of text tokens alone
    attention: float | None = None  # scales the scores, in place of 1 / sqrt(head size)
    residual: float = 1.0  # scales what each sublayer adds
    logits: float = 1.0
    # The residual stream is kept at this share of its true size, so that it fits in f16. It is a power of
    # two and needs norms on the sublayers' outputs, and then it changes no result.
    stream: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Drop:
    """A point in the decoder after which only some of a prompt's visual tokens continue."""

    layer: int  # the first layer that gets fewer tokens
    share: float  # the fraction of the original visual tokens that is kept
    by_attention: bool  # keep those that the prompt's last token attends to most, not evenly spaced ones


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
    tied_head: bool | None  # None means that it is tied unless the checkpoint stores a head
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool = False  # RMS norms on each head's query and key, before the rotation
    rotates_neighbours: bool = False  # channel 2i pairs with 2i + 1, not channel i with i + head size / 2
    gain_offset: float = 0.0  # added to the stored gain of the layers', the heads' and the final norm
    attention_gate: bool = False  # each head's query is followed by a gate on that head's output
    delta_net: DeltaNet | None = None
    post_norms: bool | None = False  # norms on each sublayer's output; None follows the stored tensors
    multipliers: Multipliers = Multipliers()
    experts: Experts | None = None
    additions: int = 0  # DeepStack's extra visual features; number k is added after layer k
    windows: Windows | None = None
    shared_kv: SharedKV | None = None
    two_way_layers: frozenset[int] = frozenset()  # there, a picture's tokens also see its later tokens
    value_norm: bool = False  # an RMS norm with no gain on each head's value
    value_is_key: bool = False  # in the layers that have no window
    layer_inputs: LayerInputs | None = None
    layer_scalars: bool = False  # each layer ends by multiplying the whole stream by a stored number
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)

    def attention_form(self, layer: int) -> AttentionForm:
        if self.windows and layer in self.windows.layers:
            return self.windows.form
        return AttentionForm(
            kv_heads=self.kv_heads, head_size=self.head_size, rope=self.rope, value_is_key=self.value_is_key
        )

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to, which is usually itself."""
        return self.shared_kv.sources.get(layer, layer) if self.shared_kv else layer

    def mlp_width_of(self, layer: int) -> int:
        shares = self.shared_kv and layer in self.shared_kv.sources
        return self.shared_kv.mlp_width if self.shared_kv and shares else self.mlp_width

    @property
    def layer_input_width(self) -> int:
        """Of a token's per-layer embeddings, side by side."""
        return self.layers * self.layer_inputs.width if self.layer_inputs else 0

    @property
    def must_stay_whole(self) -> str | None:
        """Why a layer needs more than the output of the one before it, or None if it does not."""
        if self.shared_kv:
            return "its last layers read the KV cache of earlier ones"
        return "every layer reads the first one's input" if self.layer_inputs else None

    @property
    def special_part(self) -> str | None:
        """A part that only Foveal's own runtime can run, and only with dynamic shapes, or None."""
        parts = {
            "sliding-window attention": self.windows,
            "layers that share a KV cache": self.shared_kv,
            "bidirectional attention within an image": self.two_way_layers,
            "per-layer embeddings": self.layer_inputs,
            "experts that run in parallel with its MLPs": self.experts and self.experts.beside_mlp,
        }
        return next((name for name, part in parts.items() if part), None)

    @property
    def attention_scale(self) -> float:
        return self.multipliers.attention or math.pow(self.head_size, -0.5)

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """The size of each kind of head, in attention and in any recurrent layers."""
        recurrent = (self.delta_net.key_size, self.delta_net.value_size) if self.delta_net else ()
        windowed = (self.windows.form.head_size,) if self.windows else ()
        return self.head_size, *windowed, *recurrent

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
    delta_net: str = "linear_attn"
    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] = ("post_norm1", "post_norm2")  # on the attention's and the MLP's outputs
    # Inside its attention and its MLP:
    fused_qkv: str | None = None  # one tensor in place of q_proj, k_proj and v_proj
    output: str = "o_proj"
    mlp: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # the first two can be one tensor

    @property
    def table(self) -> str:
        return f"{self.body}.{self.embeddings}.weight"

    def layer(self, index: int) -> str:
        return f"{self.body}.{self.layers}.{index}"


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints name their tensors."""

    prefixes: Mapping[str, str] = field(default_factory=dict)  # stored prefix to ours; the longest wins
    skipped: tuple[str, ...] = ()  # a tensor whose name contains one of these is ignored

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
