"""Whether a request fits in the vision encoder's buckets, and in the memory of each device."""

from bisect import bisect_right
from collections.abc import Sequence

from foveal.errors import RequestError
from foveal.progress import log
from foveal.prompt.builder import LESS_MEDIA
from foveal.prompt.inputs import Layout
from foveal.runtime.devices.backend import Backend, MemoryId
from foveal.runtime.footprint import Footprint, request_footprint
from foveal.runtime.graphs import Graphs
from foveal.runtime.host import available_bytes
from foveal.runtime.state.contiguous import UNUSED_TOKENS

_SHORT_ANSWER = 64
_HOST: MemoryId = ("cpu", 0)


class MemoryBudget:
    def __init__(self, graphs: Graphs) -> None:
        self.kept_on_host = 0  # bytes of main memory that the engine must leave to others, such as a server
        self._cached = 0  # the size of the vision cache, when it was last given
        self._graphs, self._manifest = graphs, graphs.manifest
        backends = [*(stage.backend for stage in graphs.stages), graphs.tower_backend]
        self._held_at_start = {
            each: each.held_bytes() for each in {b.memory_id: b for b in backends}.values()
        }

    def bytes_on(self, backend: Backend) -> int:
        """The bytes that requests can have: those that are free, and those that earlier ones took."""
        return backend.free_bytes() + max(0, backend.held_bytes() - self._held_at_start[backend])

    def fit(self, prompt: int, answer: int, layouts: Sequence[Layout]) -> int:
        """The most tokens of the answer that fit if the request runs alone.

        A request with no room for a short answer is refused.
        """
        if (patches := max((layout.patches for layout in layouts), default=0)) > self._manifest.most_patches:
            raise RequestError(
                f"An image or a frame takes {patches:,} patches, and the largest vision bucket holds "
                f"{self._manifest.most_patches:,}. Lower --max-pixels, or export with --target static and "
                "larger --vision-buckets."
            )
        fits = min(self._fit_on(backend, prompt, answer, layouts) for backend in self._held_at_start)
        if fits < answer:
            log.warning(
                "There is only enough free memory for an answer of %d tokens, so a longer one will be cut "
                "there.",
                fits,
            )
        return fits

    def state_limits(self, layouts: Sequence[Layout], cached: int) -> dict[MemoryId, float]:
        """What each device can give to KV caches and recurrent states, while requests have those media.

        `cached` is the size of the vision cache.
        """
        self._cached = cached
        limits: dict[MemoryId, float] = {}
        for backend in self._held_at_start:
            need = self._footprint(backend, self._graphs.chunk, layouts)
            others = need.features + need.tower + need.prefill + cached * self._holds_features(backend)
            others += self.kept_on_host * (backend.memory_id == _HOST)
            limits[backend.memory_id] = self.bytes_on(backend) - others
        return limits

    def scarcest(
        self, tokens: int, layouts: Sequence[Layout], requests: int, cached: int, on_host: int
    ) -> tuple[int, int]:
        """The bytes needed and those at hand, on the device with the least left by that many such requests.

        `cached` is for the vision cache, and `on_host` for all else.
        """
        needs = {_HOST: (on_host, available_bytes())}
        for backend in self._held_at_start:
            need = self._footprint(backend, tokens, layouts)
            more = on_host * (backend.memory_id == _HOST) + cached * self._holds_features(backend)
            more += (requests - 1) * (need.kv_cache + need.recurrent_state)
            needs[backend.memory_id] = need.total + more, self.bytes_on(backend)
        return min(needs.values(), key=lambda each: each[1] - each[0])

    def _holds_features(self, backend: Backend) -> bool:
        return backend.memory_id == self._graphs.backend.memory_id

    def _token_bytes(self, backend: Backend) -> tuple[int, int]:
        """What a token takes there in the KV caches of the whole context, and in those of a window."""
        parts = [each for each in self._graphs.state.parts if each.backend.memory_id == backend.memory_id]
        return sum(each.token_bytes for each in parts), sum(each.window_bytes for each in parts)

    def _footprint(self, backend: Backend, tokens: int, layouts: Sequence[Layout]) -> Footprint:
        tower = self._manifest.tower if self._graphs.tower_backend.memory_id == backend.memory_id else None
        whole, windowed = self._token_bytes(backend)
        return request_footprint(self._graphs.shape, tower, type(backend), whole, tokens, layouts, windowed)

    def _fit_on(self, backend: Backend, prompt: int, answer: int, layouts: Sequence[Layout]) -> int:
        token_bytes, window_bytes = self._token_bytes(backend)
        tokens = prompt + min(answer, _SHORT_ANSWER) if token_bytes or window_bytes else 0
        need = self._footprint(backend, tokens, layouts)
        room = self.bytes_on(backend) - self._cached * self._holds_features(backend)
        room = max(0, room - (0 if backend.allocates_lazily else UNUSED_TOKENS * token_bytes))
        if need.total > room:
            raise RequestError(
                f"This request needs about {need.total >> 20:,} MB of memory; {room >> 20:,} MB are free. "
                f"Its {tokens:,} tokens take {need.kv_cache >> 20:,} MB. "
                f"{LESS_MEDIA if layouts else 'Shorten it'}."
            )
        if not tokens:  # this device holds no KV cache
            return answer
        longer = range(tokens - prompt, answer + 1)
        fitting = bisect_right(
            longer, room, key=lambda each: self._footprint(backend, prompt + each, layouts).total
        )
        return longer[fitting - 1]
