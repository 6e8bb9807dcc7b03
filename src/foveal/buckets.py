"""The fixed shapes of a static folder: those that a user chooses, and what each graph then is."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from foveal.architecture import Rope

BLOCK = 64  # tokens in a block of the KV memory
_CONTEXTS = (1024, 4096)
_SHORTEST_PARTITION = 1024
_MOST_PARTITIONS = 8  # each adds nodes to every layer
_FEW = Field(min_length=1, max_length=16)


class Buckets(BaseModel):
    """Each list is in rising order."""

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
        """With no context bucket longer than a model needs."""
        longest = math.ceil(context / BLOCK) * BLOCK
        kept = sorted({min(each, longest) for each in self.context_buckets})
        return self.model_copy(update={"context_buckets": tuple(kept)})

    @property
    def blocks(self) -> int:
        """Enough for a full batch of the longest sequences, and one that stays empty to pad tables with."""
        return self.batch_sizes[-1] * self.context_buckets[-1] // BLOCK + 1


class GraphSettings(BaseModel):
    """One graph's sizes, and what the host must compute for it."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["vision", "embedding", "prefill", "decode"]
    tokens: PositiveInt  # in each row of a batch; of a tower, the visual tokens that it gives
    batch: PositiveInt = 1
    stage: int = 0
    context: PositiveInt | None = None
    partition: PositiveInt | None = None  # cached tokens that attention takes at a time
    blocks: PositiveInt | None = None
    rows: PositiveInt | None = None  # along the first axis of a tower's pixels
    rope: Rope | None = None
    padded: bool = False  # a tower that takes fewer rows too, under a mask
    window: PositiveInt | None = None  # patches in an attention window
    table_side: PositiveInt | None = None  # of learned positions, which are stretched over the picture


def partition_of(context: int) -> int:
    return min(context, max(_SHORTEST_PARTITION, math.ceil(context / _MOST_PARTITIONS / BLOCK) * BLOCK))
