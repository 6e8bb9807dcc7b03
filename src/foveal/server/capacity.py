"""The server's places and its budget of bytes, and what each request holds of them.

A request takes a place only once its whole body is here. Until then it holds its bytes on loan: when
another request needs them, stalled uploads are dropped. So half-sent uploads keep nobody out.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from foveal.server.errors import Refusal
from foveal.server.request_progress import RequestProgress

_SPARE_UPLOADS = 256  # beyond the places. Even an upload with no bytes yet takes some memory.


class Capacity:
    def __init__(self, places: int, most_bytes: int) -> None:
        self.admitted: set[Held] = set()  # queued or being answered
        self.uploads: set[Upload] = set()
        self._places, self._most_bytes = places, most_bytes

    def check_place(self) -> None:
        if len(self.admitted) >= self._places:
            raise _busy(f"The queue is full, with {len(self.admitted)} requests.")

    def begin(self, upload: "Upload") -> None:
        if len(self.uploads) >= self._places + _SPARE_UPLOADS:
            max(self.uploads, key=lambda each: each.silent_s).drop()
        self.uploads.add(upload)

    def make_room(self, size: int, upload: "Upload | None" = None) -> None:
        """Make room for `size` more bytes of this upload, or of a request that was admitted."""
        room = self._most_bytes - size - sum(each.size for each in self.admitted)
        if room < (len(upload.body) if upload else 0):
            raise _busy("The queue is full of large requests.")
        while sum(len(each.body) for each in self.uploads) > room:
            # First the one that has held the most bytes for the longest without sending more.
            others = (each for each in self.uploads if each.body and each is not upload)
            max(others, key=lambda each: len(each.body) * each.silent_s).drop()


class Upload:
    """A body that is still arriving."""

    def __init__(self, capacity: Capacity, waiting: asyncio.Timeout) -> None:
        self.body, self._last_heard = bytearray(), time.monotonic()
        self._capacity, self._waiting = capacity, waiting

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_heard

    def append(self, chunk: bytes) -> None:
        self.check_not_dropped()
        self._capacity.make_room(len(chunk), self)
        self.body += chunk
        self._last_heard = time.monotonic()

    def drop(self) -> None:
        """Free its bytes now, and end the wait for its next chunk."""
        self._capacity.uploads.remove(self)
        self.body.clear()
        self._waiting.reschedule(0)

    def check_not_dropped(self) -> None:
        if self not in self._capacity.uploads:
            raise _busy("The upload was dropped before it was complete, to make room for other requests.")


class Held(ExitStack):
    """What one request holds until it ends: its place, its bytes and its jobs."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__()
        self.size, self._capacity = 0, capacity
        self.progress = RequestProgress()

    @asynccontextmanager
    async def uploading(self) -> AsyncIterator[Upload]:
        """The block receives the body. If it ends well, the request takes a place."""
        capacity = self._capacity
        capacity.check_place()  # so that a client does not send a large body in vain
        upload = Upload(capacity, waiting := asyncio.timeout(None))
        try:
            async with waiting:
                capacity.begin(upload)
                yield upload
        except TimeoutError:
            upload.check_not_dropped()
            raise
        else:
            upload.check_not_dropped()
        finally:
            capacity.uploads.discard(upload)
        capacity.check_place()
        self.size = len(upload.body)
        capacity.admitted.add(self)
        self.callback(capacity.admitted.remove, self)

    def take(self, size: int) -> None:
        """Count more bytes, such as those of a medium that is fetched."""
        self._capacity.make_room(size)
        self.size += size


def _busy(reason: str) -> Refusal:
    return Refusal(f"{reason} Try again soon.", 429, headers={"Retry-After": "1"})
