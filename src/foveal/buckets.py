"""The fixed shapes of a static folder: the sizes that a user chooses, and each graph's settings."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from foveal.architecture import Rope

BLOCK = 64  # tokens in a block of the KV cache
_CONTEXTS = (1024, 4096)
_SHORTEST_PARTITION = 1024
_MAX_PARTITIONS = 8  # each adds nodes to every layer
_FEW = Field(min_length=1, max_length=16)


class Buckets(BaseModel):
    """The sizes for which graphs are compiled. Each list is in ascending order."""

    model_config = ConfigDict(frozen=True)

    vision_buckets: Annotated[tuple[Annotated[int, Field(gt=0, le=1 << 17)], ...], _FEW] = (1024, 4096)
    context_buckets: Annotated[
        tuple[Annotated[int, Field(gt=0, le=1 << 20, multiple_of=BLOCK)], ...], _FEW
    ] = _CONTEXTS
    batch_sizes: Annotated[tuple[Annotated[int, Field(gt=0, le=256)], ...], _FEW] = (1, 4)
    prefill_chunk: Annotated[int, Field(ge=2, le=2048)] = 128

    @field_validator("vision_buckets", "context_buckets", "batch_sizes", mode="before")
    @classmethod
    def _listed(cls, sizes: Any) -> Any:
        return sizes.split(",") if isinstance(sizes, str) else [sizes] if isinstance(sizes, int) else sizes

    @field_validator("vision_buckets", "context_buckets", "batch_sizes")
    @classmethod
    def _rising(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(sizes)))

    def within(self, context: int) -> "Buckets":
        """These buckets, with each context bucket capped at the model's `context`."""
        longest = math.ceil(context / BLOCK) * BLOCK
        kept = sorted({min(each, longest) for each in self.context_buckets})
        return self.model_copy(update={"context_buckets": tuple(kept)})

    @property
    def blocks(self) -> int:
        """The KV cache's size in blocks: a full batch of the longest sequences, plus one for padding."""
        return self.batch_sizes[-1] * self.context_buckets[-1] // BLOCK + 1


class GraphSettings(BaseModel):
    """One graph's sizes, and what the host must compute for it."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["vision", "embedding", "prefill", "decode"]
    tokens: PositiveInt  # in each row of a batch; for a vision encoder, the visual tokens that it outputs
    batch: PositiveInt = 1
    stage: int = 0
    context: PositiveInt | None = None
    partition: PositiveInt | None = None  # cached tokens that attention takes at a time
    blocks: PositiveInt | None = None
    rows: PositiveInt | None = None  # the length of the first axis of a vision encoder's pixels
    rope: Rope | None = None
    padded: bool = False  # whether a vision encoder also takes fewer rows, padded and masked
    window: PositiveInt | None = None  # patches in an attention window
    table_side: PositiveInt | None = None  # of the square of learned position embeddings


def partition_of(context: int) -> int:
    return min(context, max(_SHORTEST_PARTITION, math.ceil(context / _MAX_PARTITIONS / BLOCK) * BLOCK))
