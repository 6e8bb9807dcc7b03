"""Works out the memory that a full server needs, before it takes a request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from foveal.engine.encoder import MEDIA_AT_ONCE, VIDEOS_AT_ONCE
from foveal.errors import FovealError
from foveal.frontend.frontend import Frontend
from foveal.media.workers.limits import FRAME_MEMORY_FACTOR, configured_limits, keep_to_plan
from foveal.progress import log
from foveal.prompt.inputs import Framing
from foveal.prompt.largest import largest_request
from foveal.server.gate import BODIES_HELD
from foveal.server.media_work import FILES_AT_ONCE
from foveal.server.settings import Settings

_LEAST_CONTEXT = 1024
_WORKERS = FILES_AT_ONCE + MEDIA_AT_ONCE  # files that are being checked, and those that are being encoded
_WORKER_SHARES = _WORKERS + VIDEOS_AT_ONCE * (FRAME_MEMORY_FACTOR - 1)
_LEAST_WORKER_BYTES = 256 << 20
_BYTES_A_PIXEL = 12  # a decoded picture, and its upright and resized copies
_BODY_COPIES = 3  # as it came, parsed, and decoded
_OFF_SQUARE = 1.1  # rounding lets a picture of another shape have a few more patches than the square one


@dataclass(frozen=True)
class Plan:
    context: int
    slots: int
    patches: float  # the most in one pass of the tower
    needed: int  # bytes beyond the loaded model, on the device where they are scarcest
    free: int

    def __str__(self) -> str:
        return (
            f"{self.slots} requests of {self.context:,} tokens at once need up to {self.needed >> 20:,} MB "
            f"on top of the model's own memory, and {self.free >> 20:,} MB are free."
        )


def plan(frontend: Frontend, settings: Settings, *, may_shorten: bool) -> Plan:
    """The context is halved until it fits, if `may_shorten`. The workers get the memory that is left."""
    context = frontend.prompts.context
    while (bare := _planned(frontend, settings, context, 0)).needed > bare.free:
        if not may_shorten or context // 2 < _LEAST_CONTEXT:
            raise FovealError(
                f"{bare} Lower --context, --max-batch, --max-pixels, --cache-mb, --max-body-mb "
                "or --max-input-pixels."
            )
        context //= 2
    # Cached prefixes are not in the plan. The engine drops them before it would take this memory.
    frontend.engine.budget.kept_on_host = _request_bytes(frontend, settings)
    if not frontend.manifest.sees:
        return bare
    for worker_bytes in _worker_sizes():
        workers = _WORKER_SHARES * worker_bytes + _WORKERS * settings.max_body_bytes
        if (planned := _planned(frontend, settings, context, workers)).needed <= planned.free:
            break
    else:
        # Ordinary files take a fraction of the limit, so this is no reason to refuse to serve.
        log.warning(
            "Large PDFs and videos could take %s MB more memory than is free when the server is under full "
            "load.",
            f"{(planned.needed - planned.free) >> 20:,}",
        )
    _hold_workers_to(worker_bytes)
    return planned


def _planned(frontend: Frontend, settings: Settings, context: int, worker_bytes: int) -> Plan:
    engine, manifest = frontend.engine, frontend.manifest
    framing, slots = Framing(max_pixels=settings.max_pixels), engine.max_batch
    on_host = _request_bytes(frontend, settings) + worker_bytes
    layouts = largest_request(frontend.prompts.seen_inputs, framing, context, manifest.most_patches)
    patches = _OFF_SQUARE * layouts[0].patches if layouts else math.inf
    needed, free = engine.budget.scarcest(context, layouts, slots, engine.vision_cache.max_bytes, on_host)
    return Plan(context, slots, patches, needed, free)


def _request_bytes(frontend: Frontend, settings: Settings) -> int:
    """The main memory for the bodies of requests, and for their decoded pictures."""
    pixels = _BYTES_A_PIXEL * settings.max_input_pixels * frontend.manifest.sees
    return _BODY_COPIES * BODIES_HELD * settings.max_body_bytes + pixels


def _worker_sizes() -> Iterator[int]:
    yield (size := configured_limits().memory_bytes)
    while (size := size // 2) >= _LEAST_WORKER_BYTES:
        yield size


def _hold_workers_to(size: int) -> None:
    lowered = size < configured_limits().memory_bytes
    keep_to_plan(size if lowered else math.inf)
    if lowered:
        log.warning(
            "Reading a PDF or a video may take only %s MB, because no more memory is free. "
            "To allow more, lower --context or --max-batch.",
            f"{size >> 20:,}",
        )
