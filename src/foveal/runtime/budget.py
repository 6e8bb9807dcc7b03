"""Whether a request fits in the tower's buckets, and in the memory of each device."""

from collections.abc import Sequence

from foveal.errors import RequestError
from foveal.progress import log
from foveal.prompt.builder import LESS_MEDIA
from foveal.prompt.inputs import Layout
from foveal.runtime.devices.backend import Backend
from foveal.runtime.footprint import Footprint, request_footprint
from foveal.runtime.graphs import Graphs
from foveal.runtime.host import available_bytes

_SHORT_ANSWER = 64
_HOST = ("cpu", 0)


class MemoryBudget:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs, self._manifest = graphs, graphs.manifest
        backends = [*(stage.backend for stage in graphs.stages), graphs.tower_backend]
        self._held_at_start = {each: each.held_bytes() for each in {_memory(b): b for b in backends}.values()}

    def bytes_on(self, backend: Backend) -> int:
        """That one request could have: those that are free, and those that earlier ones took."""
        return backend.free_bytes() + max(0, backend.held_bytes() - self._held_at_start[backend])

    def fit(self, prompt: int, answer: int, layouts: Sequence[Layout]) -> int:
        """The most tokens of the answer that fit. A request with no room for a short one is refused."""
        if (patches := max((layout.patches for layout in layouts), default=0)) > self._manifest.most_patches:
            raise RequestError(
                f"A picture or frame takes {patches:,} patches, and the largest vision bucket holds "
                f"{self._manifest.most_patches:,}. Lower --max-pixels, or export with --target static and "
                "larger --vision-buckets."
            )
        fits = min(self._fit_on(backend, prompt, answer, layouts) for backend in self._held_at_start)
        if fits < answer:
            log.warning("The free memory holds an answer of %d tokens, so it will end there at most.", fits)
        return fits

    def scarcest(
        self, tokens: int, layouts: Sequence[Layout], slots: int, cached: int, on_host: int
    ) -> tuple[int, int]:
        """The bytes needed and those at hand, where the least is left with such a request in each slot.

        Prompts are read one at a time. `cached` is for visual features, and `on_host` for all else.
        """
        needs = {_HOST: (on_host, available_bytes())}
        for backend in self._held_at_start:
            need, host = self._footprint(backend, tokens, layouts), _memory(backend) == _HOST
            kv = int(slots * need.kv_cache * (1 if host else 1.5))  # a GPU holds both sizes while slots grow
            more = on_host * host + cached * (_memory(backend) == _memory(self._graphs.backend))
            needs[_memory(backend)] = need.total - need.kv_cache + kv + more, self.bytes_on(backend)
        return min(needs.values(), key=lambda each: each[1] - each[0])

    def _token_bytes(self, backend: Backend) -> int:
        return sum(
            each.memory.token_bytes
            for each in self._graphs.stages
            if _memory(each.backend) == _memory(backend)
        )

    def _footprint(self, backend: Backend, tokens: int, layouts: Sequence[Layout]) -> Footprint:
        tower = self._manifest.tower if _memory(self._graphs.tower_backend) == _memory(backend) else None
        return request_footprint(
            self._graphs.shape, tower, type(backend), self._token_bytes(backend), tokens, layouts
        )

    def _fit_on(self, backend: Backend, prompt: int, answer: int, layouts: Sequence[Layout]) -> int:
        token_bytes = self._token_bytes(backend)
        tokens = prompt + min(answer, _SHORT_ANSWER) if token_bytes else 0
        need = self._footprint(backend, tokens, layouts)
        if need.total > (room := self.bytes_on(backend)):
            raise RequestError(
                f"This request needs about {need.total >> 20:,} MB of memory; {room >> 20:,} MB are free. "
                f"Its {tokens:,} tokens take {need.kv_cache >> 20:,} MB. "
                f"{LESS_MEDIA if layouts else 'Shorten it'}."
            )
        return min(answer, tokens - prompt + (room - need.total) // token_bytes) if token_bytes else answer


def _memory(backend: Backend) -> tuple[str, int]:
    return backend.memory_name, backend.number
