"""What the manifest declares about each layer of a decoder: how it mixes tokens, and the state it keeps."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class FullCache(_Frozen):
    """A key and a value for every token, in the decoder's KV heads. It can be cut at any length."""

    kind: Literal["full"] = "full"


class WindowCache(_Frozen):
    """A key and a value for the latest tokens alone. It can be cut only by a little."""

    kind: Literal["window"] = "window"
    window: PositiveInt  # a query sees this many keys, its own included
    kv_heads: PositiveInt
    head_size: PositiveInt


class SharedCache(_Frozen):
    """The layer keeps nothing, and reads the cache of an earlier one."""

    kind: Literal["shared"] = "shared"
    source: NonNegativeInt


class StateTensor(_Frozen):
    name: str
    shape: tuple[PositiveInt, ...]  # for one sequence
    always_f32: bool = False  # otherwise it has the type of the activations

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class RecurrentState(_Frozen):
    """Tensors of a fixed size, which are zero before the first token. They stand for exactly one length."""

    kind: Literal["recurrent"] = "recurrent"
    tensors: tuple[StateTensor, ...]

    @property
    def values(self) -> int:
        return sum(tensor.values for tensor in self.tensors)


class LayerSpec(_Frozen):
    mixer: Literal["attention", "gated_delta_net"]
    rotary_channels: NonNegativeInt  # of each head; 0 for a layer that uses no positions
    state: Annotated[FullCache | WindowCache | SharedCache | RecurrentState, Field(discriminator="kind")]
    two_way: bool = False  # each unbroken run of visual tokens attends to all of itself
