"""Decides what each step does. It holds no tensors, so it is tested without a model.

A step decodes one token of every running sequence, and does one bounded piece of work on the
oldest prompt: a pass of the vision tower, or a chunk of prefill. So answers keep moving while a
long prompt is read. A finished sequence's slot keeps its contents, and is the prefix cache.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

# Attention has another kernel for a lone token, which rounds differently, and int8 magnifies that.
# With two or more, a prompt's result does not depend on where it was cut or how much was cached.
_SHORTEST_CHUNK = 2


@dataclass(eq=False)
class Work:
    """A sequence, as the scheduler sees it."""

    keys: list[Hashable]  # one a token: the prompt's, then each generated token
    media: Sequence[range] = ()  # from each medium's first visual token to its last
    slot: int = field(default=-1, init=False)
    computed: int = field(default=0, init=False)  # tokens whose KV entries are in the slot
    reused: int = field(default=0, init=False)  # how many of them came from the prefix cache
    next_medium: int = field(default=0, init=False)  # the earlier ones are encoded, or not needed


class Memory(Protocol):
    def share(self, source: int, target: int, tokens: int) -> None: ...
    def truncate(self, slot: int, tokens: int) -> None: ...
    def free(self, slot: int) -> None: ...


W = TypeVar("W", bound=Work)


@dataclass(frozen=True)
class Plan(Generic[W]):
    decode: list[W]
    encode: W | None = None  # one pass over its next medium
    prefill: tuple[W, range] | None = None  # an empty range gives more turns to a prompt with no token yet


class Scheduler(Generic[W]):
    def __init__(self, memory: Memory, *, slots: int, chunk: int, cache_tokens: int) -> None:
        self._memory = memory
        self._chunk = chunk
        self._cache_tokens = cache_tokens
        self._waiting: deque[W] = deque()
        self._reading: W | None = None
        self._decoding: list[W] = []
        self._empty = set(range(slots))
        self._cached: dict[int, list[Hashable]] = {}  # idle slots, least recently used first

    def add(self, work: W) -> None:
        self._waiting.append(work)

    def plan(self) -> Plan[W]:
        # Prompts are admitted one at a time, so each can reuse all that the one before it computed.
        if self._reading is None and self._waiting and (self._empty or self._cached):
            self._reading = self._admit(self._waiting.popleft())
        work, decode = self._reading, list(self._decoding)
        if work is None:
            return Plan(decode)
        stop = work.computed + self._chunk
        chunk = range(work.computed, stop if stop + _SHORTEST_CHUNK <= len(work.keys) else len(work.keys))
        if work.next_medium < len(work.media) and work.media[work.next_medium].start < chunk.stop:
            return Plan(decode, encode=work)
        return Plan(decode, prefill=(work, chunk))

    def encoded(self, work: W) -> None:
        work.next_medium += 1

    def computed(self, work: W, tokens: int) -> None:
        work.computed += tokens

    def generated(self, work: W, token: int) -> None:
        work.keys.append(token)
        if work is self._reading:
            self._reading = None
            self._decoding.append(work)

    def remove(self, work: W) -> None:
        """End a sequence, at any stage."""
        if work.slot < 0:
            self._waiting.remove(work)
            return
        if work is self._reading:
            self._reading = None
        else:
            self._decoding.remove(work)
        self._cached[work.slot] = work.keys[: work.computed]
        # The newest always stays: it took no more room while it ran, and a chat continues from it.
        while len(self._cached) > 1 and sum(map(len, self._cached.values())) > self._cache_tokens:
            self._empty.add(self._evict())

    def _admit(self, work: W) -> W:
        held = self._cached | {other.slot: other.keys[: other.computed] for other in self._decoding}
        wanted = work.keys[:-_SHORTEST_CHUNK]  # the end always runs, for its logits
        matches = {slot: common_prefix(keys, wanted) for slot, keys in held.items()}
        best = max(
            matches, key=lambda slot: (matches[slot], slot in self._cached, -len(held[slot])), default=-1
        )
        shared = matches.get(best, 0)

        oldest = None if self._empty else next(iter(self._cached))
        if best in self._cached and (2 * shared >= len(held[best]) or best == oldest):
            del self._cached[best]  # little of it is lost, or it was the next to go
            work.slot = best
            self._memory.truncate(best, shared)
        else:
            work.slot = min(self._empty) if self._empty else self._evict()
            self._empty.discard(work.slot)
            if shared:
                self._memory.share(best, work.slot, shared)
        work.computed = work.reused = shared
        work.next_medium = sum(medium.stop <= shared for medium in work.media)
        return work

    def _evict(self) -> int:
        slot = next(iter(self._cached))
        del self._cached[slot]
        self._memory.free(slot)
        return slot


def common_prefix(left: Sequence[Hashable], right: Sequence[Hashable]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))
