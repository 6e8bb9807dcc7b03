"""Keeps weights under FOVEAL_HOME in the layout that the kernels multiply, and maps them into a session.

So only a folder's first load packs them, and processes that run the same model share their memory.
"""

import ctypes
import errno
import hashlib
import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from foveal.checksums import stamp_of
from foveal.errors import FovealError
from foveal.home import home, locked
from foveal.packed_folders import discard_orphans, make_packed_folder, packed_folder
from foveal.progress import bar, log
from foveal.runtime import kernels
from foveal.runtime.host import count_as_used


class _Matrix(ctypes.Structure):
    """`PackedMatrix` in kernels/loading.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("bytes", ctypes.c_int64),
        ("data", ctypes.c_void_p),
        ("pack", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)),
        ("next", ctypes.c_void_p),
    )


class _Loading(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64), ("matrices", ctypes.c_void_p))


def open_packed(graph: Path, library: Path, threads: int, open_session: Callable[[], Any]) -> Any:
    """The session that `open_session` makes of `graph`, with its kernels' weights in place."""
    stamps = _stamps(graph)
    session, matrices = opened_for(threads, library, open_session)
    # Without a mapped file, the kernels pack into memory when they first run. That is also the answer to a
    # folder that was replaced meanwhile, as the session could then hold either its old weights or its new.
    if not matrices or not stamps or _stamps(graph) != stamps:
        return session
    file = _PackedFile(graph, library, matrices, stamps)
    if (mapped := file.mapped()) is None:
        try:
            file.write(matrices)
        except (FovealError, OSError) as error:
            _report_unwritable(home(), getattr(error.__cause__ or error, "strerror", None))
            return session
        del session, matrices  # packing has made the stored weights resident, until their session ends
        session, matrices = opened_for(threads, library, open_session)
        if _stamps(graph) != stamps or (mapped := file.mapped()) is None:
            return session
    session.packed_weights = pages = np.frombuffer(mapped, np.uint8)  # so it lasts as long as the session
    count_as_used(file.path, pages)
    for matrix in matrices:
        matrix.data = pages.ctypes.data + file.offsets[matrix.name]
    return session


def _part(graph: Path) -> str:
    """Such as "decoder", with which the names of its graphs and weights start."""
    return graph.name.partition(".")[0]


def _stamps(graph: Path) -> list[str]:
    """They change with any file of the graph's part. Empty if the files cannot be listed."""
    try:
        return [stamp_of(each.stat()) for each in sorted(graph.parent.glob(f"{_part(graph)}.*"))]
    except OSError:
        return []


def opened_for(threads: int, library: Path, open_session: Callable[[], Any]) -> tuple[Any, list[_Matrix]]:
    """A session, and its kernels' matrices. Those are valid only while it lasts."""
    loading, report_to = _Loading(threads), kernels.opened(library).report_to
    try:
        report_to(ctypes.byref(loading))
        session = open_session()
    finally:
        report_to(None)
    matrices, address = [], loading.matrices
    while address:
        matrices.append(_Matrix.from_address(address))
        address = matrices[-1].next
    return session, matrices


class _PackedFile:
    """The matrices end to end, in the order of their names, and a record of what they were packed from.

    Graphs that have the same matrices, such as the buckets of a static folder, have the same file.
    """

    def __init__(
        self, graph: Path, library: Path, matrices: Sequence[_Matrix], stamps: Sequence[str]
    ) -> None:
        self._folder, self._part, self._stamps = graph.parent, _part(graph), list(stamps)
        sizes = sorted({each.name: each.bytes for each in matrices}.items())
        self.offsets: dict[bytes, int] = {}
        self._bytes = 0
        for name, size in sizes:
            self.offsets[name] = self._bytes
            self._bytes += size + -size % 64  # each starts on a cache line
        names = hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
        self.path = packed_folder(self._folder) / f"{self._part}-{names}-{library.stem}.bin"
        self._record = self.path.with_suffix(".json")
        self._library = _checksum(library)

    def mapped(self) -> mmap.mmap | None:
        """None if the file is absent, or if it or what it was packed from has changed since."""
        try:
            with self.path.open("rb") as file:
                if json.loads(self._record.read_bytes()) != self._describe(file.fileno()):
                    return None
                mapped = mmap.mmap(file.fileno(), self._bytes, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel can be built without them
                mapped.madvise(mmap.MADV_HUGEPAGE)
        return mapped

    def write(self, matrices: Sequence[_Matrix]) -> None:
        waiting = partial(log.info, "Waiting for another process to pack the weights of %s", self._folder)
        make_packed_folder(self._folder)
        with locked(self.path.with_suffix(".lock"), waiting):
            if self.mapped() is not None:
                return
            discard_orphans()
            self._discard_outdated()
            if shutil.disk_usage(self.path.parent).free < self._bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            draft = self.path.with_suffix(".draft")
            try:
                self._fill(draft, matrices)
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)
            with self.path.open("rb") as file:
                self._record.write_text(json.dumps(self._describe(file.fileno())))

    def _discard_outdated(self) -> None:
        """The files of this part that were packed from what the folder held before."""
        for record in self.path.parent.glob(f"{self._part}-*.json"):
            with suppress(OSError, ValueError, TypeError, KeyError):
                if json.loads(record.read_bytes())[2:] != self._stamps:
                    record.with_suffix(".bin").unlink()
                    record.unlink()

    def _fill(self, path: Path, matrices: Sequence[_Matrix]) -> None:
        by_name = {each.name: each for each in matrices}
        with path.open("wb") as file, bar("Packing", self._bytes) as progress:
            for name in self.offsets:
                matrix = by_name[name]
                room = np.zeros(matrix.bytes + -matrix.bytes % 64, np.uint8)
                matrix.pack(ctypes.addressof(matrix), room.ctypes.data)
                progress.update(file.write(room.data))
            file.flush()
            os.fsync(file.fileno())  # or after a crash, the record could vouch for a file with holes

    def _describe(self, descriptor: int) -> list[str]:
        return [stamp_of(os.fstat(descriptor)), self._library, *self._stamps]


@cache
def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


@cache
def _report_unwritable(place: Path, reason: str | None) -> None:
    log.info(
        "Cannot write %s (set by FOVEAL_HOME): %s. Weights will be packed in memory at each start.",
        place,
        reason,
    )
