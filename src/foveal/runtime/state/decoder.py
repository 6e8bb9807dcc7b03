"""The state of a whole decoder, whose stages can be on several devices."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from foveal.runtime.devices.backend import MemoryId
from foveal.runtime.state.memory import Growth, Memory


class DecoderState:
    """The memories of all stages, as one. It keeps them within a limit for each device."""

    def __init__(self, parts: Sequence[Memory]) -> None:
        self.parts = parts
        self.lengths = parts[0].lengths
        self.token_bytes = sum(part.token_bytes for part in parts)
        self.is_recurrent = any(part.recurrent_bytes for part in parts)
        self._windowed = next((part for part in parts if part.window), None)
        self.has_window = self._windowed is not None
        self.limits: dict[MemoryId, float] = {part.backend.memory_id: math.inf for part in parts}

    def start(self, sequence: int) -> None:
        for part in self.parts:
            part.start(sequence)

    def shortest_prefix(self, sequence: int, *, after_step: bool = False) -> int:
        """The fewest tokens to which its KV caches can be cut, now or once it has run another step."""
        if (part := self._windowed) is None or part.window is None:
            return 0
        start = part.window.start(self.lengths[sequence]) if after_step else part.starts[sequence]
        return part.window.shortest_length(start)

    def fork(self, source: int, target: int, tokens: int, growth: Growth) -> bool:
        """Adds `target` with the first `tokens` of `source`, if that leaves room for `growth`."""
        if min(self._spare(growth, forked=tokens)) < 0:
            return False
        removed = self.lengths[source] - tokens  # a later stage can hold fewer tokens, as in `truncate`
        try:
            for part in self.parts:
                part.fork(source, target, part.lengths[source] - removed)
        except MemoryError:
            self.free(target)
            return False
        return True

    def truncate(self, sequence: int, tokens: int) -> None:
        """A later stage can hold fewer tokens than the first, so each loses the same number from its end."""
        if removed := self.lengths[sequence] - tokens:
            for part in self.parts:
                part.truncate(sequence, part.lengths[sequence] - removed)

    def free(self, sequence: int) -> None:
        for part in self.parts:
            if sequence in part.lengths:
                part.free(sequence)

    def has_room(self, growth: Growth, without: Collection[int] = ()) -> bool:
        """Whether that growth is within the limits, once the sequences in `without` are freed."""
        return min(self._spare(growth, without=without)) >= 0

    def reserve(self, growth: Growth) -> bool:
        """Allocates for that growth. False if it is past a limit, or a device has run out of memory."""
        spares = self._spare(growth)
        if min(spares) < 0:
            return False
        try:
            for part, spare in zip(self.parts, spares, strict=True):
                part.reserve(growth, spare / len(self.parts))
        except MemoryError:
            return False
        return True

    def bytes_only_of(self, sequences: Collection[int]) -> int:
        return sum(part.bytes_only_of(sequences) for part in self.parts)

    def release(self) -> None:
        for part in self.parts:
            with suppress(MemoryError):  # shrinking needs a little memory, and can wait
                part.release()

    def _spare(self, growth: Growth, forked: int = 0, without: Collection[int] = ()) -> list[float]:
        """For each stage, the bytes that its device would have left."""
        needs = [
            part.bytes_with(growth) + (forked and part.bytes_to_fork(forked)) - part.bytes_only_of(without)
            for part in self.parts
        ]
        on_device = Counter[MemoryId]()
        for part, need in zip(self.parts, needs, strict=True):
            on_device[part.backend.memory_id] += need
        return [
            min(self.limits[device] - on_device[device], part.capacity_bytes - need)
            for part, need in zip(self.parts, needs, strict=True)
            for device in [part.backend.memory_id]
        ]
