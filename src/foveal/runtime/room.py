"""Whether a request fits in the tower's buckets, and in the memory of each device."""

from collections.abc import Sequence

from foveal.errors import RequestError
from foveal.progress import log
from foveal.prompt.builder import LESS_MEDIA
from foveal.prompt.inputs import Layout
from foveal.runtime.devices.backend import Backend
from foveal.runtime.footprint import request_footprint
from foveal.runtime.graphs import Graphs

_SHORT_ANSWER = 64


class Room:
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

    def _fit_on(self, backend: Backend, prompt: int, answer: int, layouts: Sequence[Layout]) -> int:
        graphs, here = self._graphs, _memory(backend)
        token_bytes = sum(each.memory.token_bytes for each in graphs.stages if _memory(each.backend) == here)
        tokens = prompt + min(answer, _SHORT_ANSWER) if token_bytes else 0
        tower = self._manifest.tower if _memory(graphs.tower_backend) == here else None
        need = request_footprint(graphs.shape, tower, type(backend), token_bytes, tokens, layouts)
        if need.total > (room := self.bytes_on(backend)):
            raise RequestError(
                f"This request needs about {need.total >> 20:,} MB of memory; {room >> 20:,} MB are free. "
                f"Its {tokens:,} tokens take {need.kv_cache >> 20:,} MB. "
                f"{LESS_MEDIA if layouts else 'Shorten it'}."
            )
        return min(answer, tokens - prompt + (room - need.total) // token_bytes) if token_bytes else answer


def _memory(backend: Backend) -> tuple[str, int]:
    return backend.memory_name, backend.number
