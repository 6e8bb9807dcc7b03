"""Runs tasks in worker processes, and kills a worker that passes a limit or whose request is cancelled."""

import os
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from pickle import PickleBuffer
from typing import Any

import psutil

from foveal.cancellation import Cancelled, check_cancelled
from foveal.errors import MediaError
from foveal.media.files import Source, read_file
from foveal.media.workers.limits import MEMORY_VARIABLE, TIME_VARIABLE, Limits, current_limits
from foveal.media.workers.messages import Preload, Reply, Task, receive, send
from foveal.notices import warn

_POLL_S = 0.02
_LONGEST_POLL_S = 1  # a longer gap means that the program was suspended, which is not the file's fault
_MAX_IDLE = 3
_MAX_IDLE_BYTES = 128 << 20  # a larger worker is not reused, as its memory would count against the next file
_ITEM_CREDIT = 1 / 20  # the fraction of the time limit that each item earns back


class _Allowance:
    """The time that a task has left. A small file cannot escape the limit by yielding many slow items."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.seconds_left = limits, limits.seconds

    def credit(self, reply: Reply) -> None:
        """Progress through the file restores the whole time limit, and an item a small part of it."""
        part = 1 if reply.kind == "progress" else _ITEM_CREDIT
        self.seconds_left = min(self.seconds_left + part * self.limits.seconds, self.limits.seconds)


class _Worker:
    def __init__(self) -> None:
        from foveal.media.workers.spawning import spawn  # pictures need no worker, and loky is slow to import

        self._process, self.connection = spawn()
        self._usage, self.owner = psutil.Process(self._process.pid), os.getpid()
        self.busy = False  # it has been asked, and has not yet answered

    @property
    def alive(self) -> bool:
        return self.owner == os.getpid() and self._process.exitcode is None

    def resident_bytes(self) -> int:
        try:
            return int(self._usage.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0

    def kill(self) -> None:
        self._process.join()
        self.connection.close()

    def ask(self, request: Task | str, subject: str, allowance: _Allowance) -> Reply:
        self.busy = True
        try:
            send(self.connection, request)
            while (reply := self._wait(subject, allowance)).kind == "progress":
                pass
        except (EOFError, OSError) as error:
            raise MediaError(
                f"{subject} crashed the process that was reading it. The file may be damaged, or the machine "
                "may be out of memory. Save or convert it again."
            ) from error
        self.busy = False
        return reply

    def _wait(self, subject: str, allowance: _Allowance) -> Reply:
        limits, last = allowance.limits, time.monotonic()
        while True:
            ready = self.connection.poll(_POLL_S)
            now = time.monotonic()
            allowance.seconds_left -= min(now - last, _LONGEST_POLL_S)
            last = now
            check_cancelled()
            if self.resident_bytes() > limits.memory_bytes:
                raise MediaError(
                    f"{subject} takes more than the limit of {limits.memory_bytes >> 20:,} MB of memory to "
                    f"read. Simplify or shrink it, or raise {MEMORY_VARIABLE}."
                )
            if allowance.seconds_left < 0:
                raise MediaError(
                    f"{subject} takes more than the limit of {limits.seconds:g} seconds to read. "
                    f"Simplify or convert it, or raise {TIME_VARIABLE}."
                )
            if ready:
                reply: Reply = receive(self.connection)
                allowance.credit(reply)
                return reply


class _Pool:
    """Each task has a worker to itself, so killing that worker harms no other task."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        # Held here so that the garbage collector cannot close a connection before its abandoned task does.
        self._all: set[_Worker] = set()
        self._spawning = threading.Lock()

    def take(self) -> _Worker:
        with suppress(IndexError):
            while not (worker := self._idle.pop()).alive:
                self._end(worker)
            return worker
        with self._spawning:
            self._all.add(worker := _Worker())
        return worker

    def give_back(self, worker: _Worker) -> None:
        reusable = not worker.busy and worker.alive and worker.resident_bytes() < _MAX_IDLE_BYTES
        if reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(worker)
        else:
            self._end(worker)

    def _end(self, worker: _Worker) -> None:
        worker.kill()
        self._all.discard(worker)

    def forget_after_fork(self) -> None:
        """The workers stay the parent's, and each must see its connection close when the parent ends."""
        for worker in self._all:
            worker.connection.close()
        self._idle, self._spawning = [], threading.Lock()


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.forget_after_fork)


def start_early(module: str) -> None:
    """Start a worker and have it import a module of this package, without waiting for either."""
    worker = _POOL.take()
    with suppress(OSError):  # the task that needs this worker will report that it has crashed
        send(worker.connection, Preload(module))
    _POOL.give_back(worker)


def stream(
    function: str, source: Source, *arguments: Any, subject: str, memory_factor: int = 1
) -> Generator[Any]:
    """The items of `function(source, *arguments)`, each computed in a worker when it is asked for.

    `subject` names the file, or the part of it, at the start of an error's message.
    The task may use `memory_factor` times the memory limit.
    """
    limits, source = current_limits(), _as_seen_by_a_worker(source)
    sent_bytes = len(source) if isinstance(source, bytes) else 0
    allowance = _Allowance(Limits(limits.seconds, memory_factor * limits.memory_bytes + sent_bytes))
    request: Task | str = Task(
        function, (PickleBuffer(source) if isinstance(source, bytes) else source, *arguments)
    )
    check_cancelled()
    worker = _POOL.take()
    try:
        while True:
            reply, request = worker.ask(request, subject, allowance), "next"
            for warning in reply.warnings:
                warn(warning)
            if reply.kind == "end":
                return
            if isinstance(reply.value, Exception):
                raise reply.value
            if reply.kind == "error":
                raise MediaError(f"{subject} cannot be read ({reply.value:.200}). Save or convert it again.")
            items = [reply.value]
            del reply  # so that a large frame is freed as soon as the caller has finished with it
            yield items.pop()
    except GeneratorExit:
        with suppress(MediaError, Cancelled):
            worker.ask("close", subject, allowance)
        raise
    finally:
        _POOL.give_back(worker)


def _as_seen_by_a_worker(source: Source) -> Source:
    """A worker has another current directory, and a path such as /dev/stdin means another file there."""
    if isinstance(source, bytes):
        return source
    real = Path(os.path.realpath(source))
    return real if real.is_file() and not real.is_relative_to("/dev/fd") else read_file(source)
