"""What every runner's memory can do with the sequences that it holds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Backend
from foveal.runtime.state.pages import Window

Growth = Mapping[int, int]  # every running sequence, and how many tokens it is about to gain

LONGEST_TWO_WAY_RUN = 1280  # visual tokens that see each other, and so must run in one step
# A step takes a few tokens more than its size, rather than leave them for a step of their own.
_STEP_SLACK = 4


def window_of(shape: DecoderShape, prefill_chunk: int) -> Window | None:
    longest = max(prefill_chunk, LONGEST_TWO_WAY_RUN * shape.has_two_way_pictures) + _STEP_SLACK
    return Window(cache.window, longest) if (cache := shape.window_cache) else None


class Memory(ABC):
    """The state of one graph's layers. A sequence is known by a number that its user chooses.

    Methods that allocate raise MemoryError if the device has none left, and then every sequence is intact.
    """

    backend: Backend
    lengths: dict[int, int]  # of each sequence, in tokens
    token_bytes: int  # that a token adds to the KV caches of the whole context
    window_bytes = 0  # that it adds to those of a window, until it leaves that
    window: Window | None = None
    starts: Mapping[int, int]  # if there is a window, the first token that each sequence still has in it
    recurrent_bytes = 0  # of a sequence's recurrent state
    capacity_bytes = math.inf  # finite if all of it was allocated at the start

    @abstractmethod
    def start(self, sequence: int) -> None:
        """Adds an empty sequence. This allocates nothing."""

    @abstractmethod
    def fork(self, source: int, target: int, tokens: int) -> None:
        """Adds `target`, with the first `tokens` of `source`. A recurrent state is copied only whole."""

    @abstractmethod
    def truncate(self, sequence: int, tokens: int) -> None:
        """Cuts the KV cache. A recurrent state cannot be cut."""

    @abstractmethod
    def free(self, sequence: int) -> None: ...

    @abstractmethod
    def bytes_with(self, growth: Growth) -> int:
        """The least that it would take after that growth. A sequence that it lacks counts as a new one."""

    @abstractmethod
    def bytes_to_fork(self, tokens: int) -> int: ...

    @abstractmethod
    def bytes_only_of(self, sequences: Collection[int]) -> int:
        """What freeing those sequences would save."""

    def reserve(self, growth: Growth, spare_bytes: float) -> None:  # noqa: B027
        """Allocates for that growth. It may take up to `spare_bytes` more than `bytes_with` says."""

    def release(self) -> None:  # noqa: B027
        """Gives memory that no sequence uses back to the system."""
