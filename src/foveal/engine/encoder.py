"""Decodes media and runs the vision encoder beside the engine's steps, for several requests."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from foveal.engine.encoding import Encoding
from foveal.engine.features import FeatureCache
from foveal.engine.finite import check_finite
from foveal.engine.prompt_job import PromptJob
from foveal.runtime.devices.backend import Array
from foveal.runtime.graphs import Graphs
from foveal.runtime.threads import ThreadPool

# How many media are open at once. Each holds its decoded pixels, and a video holds a worker process too.
# One place of each kind is kept for a request with less than half as much work left as the others.
MEDIA_AT_ONCE = 3
VIDEOS_AT_ONCE = 2


class Encoder:
    """Only the thread that runs a step calls it, and no call waits for a file to be decoded.

    On a CPU the vision encoder has a thread of its own, since one pass can take many seconds. Other devices
    run one graph at a time, so their passes run between the steps. So do those of a job that wants
    throughput more than a quick answer.
    """

    def __init__(self, graphs: Graphs, cache_bytes: int, notify: Callable[[], object]) -> None:
        """`notify` is called, on any thread, when `poll` has something new to find."""
        self.cache = FeatureCache(cache_bytes)
        graphs.backend.free_with(self.cache)
        self._graphs, self._notify = graphs, lambda _: notify()
        self._loaders = [ThreadPool(1, "foveal-decoder") for _ in range(MEDIA_AT_ONCE)]
        self._thread = ThreadPool(1, "foveal-encoder") if graphs.tower_backend.name == "cpu" else None
        self._open: dict[PromptJob, Encoding] = {}
        self._passes: dict[PromptJob, Future[Array | None]] = {}

    @property
    def busy_with(self) -> PromptJob | None:
        """The request whose pass has started, and has not been collected."""
        return next(iter(self._passes), None)

    def poll(self, job: PromptJob) -> Array | None:
        """The features of the job's next medium, if they are ready. Raises if the medium has failed."""
        encoding = self._open.get(job)
        if encoding is None:
            return self.cache.get(job.next_layout)
        if job in self._passes and self._passes[job].done():
            result = self._passes.pop(job).result()
            if result is not None:
                result = check_finite(self._graphs.backend.put(result), "vision encoder")
            if (features := encoding.add(result)) is not None:
                self.cache.add(self._open.pop(job).layout, features, tuple(encoding.warnings))
                return features
            job.encoded_share = encoding.passes_done / encoding.layout.passes
        job.has_pixels = encoding.has_pixels
        return None

    def open(self, jobs: Sequence[PromptJob]) -> None:
        """Starts to decode the next medium of as many of these jobs as there is room for, in order."""
        for job in jobs:
            layout = job.next_layout
            # A medium that another job is encoding will come from the cache.
            is_open = any(each.layout.key == layout.key for each in self._open.values())
            if not is_open and self.cache.get(layout) is None and (loader := self._free_loader(job)):
                assert self._graphs.tower is not None
                batch, threads = self._graphs.tower.tiles_at_once, self._graphs.tower_backend.threads
                self._open[job] = Encoding(job, loader, batch, threads, self._notify)

    def _free_loader(self, job: PromptJob) -> ThreadPool | None:
        *ordinary, for_short = self._loaders
        users = {each.loader: other for other, each in self._open.items()}
        rivals = [users[each] for each in ordinary if each in users]
        videos = [each for each in rivals if each.next_layout.outline.kind == "video"]
        if job.next_layout.outline.kind == "video" and len(videos) >= VIDEOS_AT_ONCE - 1:
            rivals = videos
        elif len(rivals) < len(ordinary):
            return next(each for each in ordinary if each not in users)
        is_short = 2 * job.remaining < min(each.remaining for each in rivals)
        return for_short if is_short and for_short not in users else None

    def start_pass(self, job: PromptJob) -> None:
        feed, job.has_pixels = self._open[job].next_feed(), False
        # The encoder and the decoder lose time when they compete for the same cores.
        takes_turns = job.wants_throughput and self._graphs.backend.name == "cpu"
        if feed is not None and self._thread and not takes_turns:
            future: Future[Array | None] = self._thread.submit(self._graphs.encode, feed)
        else:
            future = Future()
            future.set_result(None if feed is None else self._graphs.encode(feed))
        future.add_done_callback(self._notify)
        self._passes[job] = future

    def drop(self, job: PromptJob) -> None:
        """Gives up the job's medium. A pass that has begun runs to its end, and its result is ignored."""
        if encoding := self._open.pop(job, None):
            encoding.dropped = True
        if running := self._passes.pop(job, None):
            running.cancel()
