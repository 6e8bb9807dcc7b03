"""A thread pool that keeps working after the main thread has returned.

The standard `ThreadPoolExecutor` refuses new work from that moment, although the program's other threads may
use a model for long after.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Tasks = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]  # None ends the threads

_unfinished: set[Future[Any]] = set()
_pools: weakref.WeakSet["ThreadPool"] = weakref.WeakSet()


class ThreadPool(Executor):
    """Use it like `ThreadPoolExecutor`. Its threads start on demand, and end when it is shut down or dropped.

    They are daemons, so an idle pool never keeps the program alive. Submitted work is finished before exit.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._is_shut_down = False
        self._reset()
        _pools.add(self)

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(f"The thread pool {self._name} has been shut down.")
            if len(self._threads) < self._size:
                thread = threading.Thread(target=_work, args=[self._tasks], name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            future = Future[Result]()
            for futures in (self._futures, _unfinished):
                futures.add(future)
                future.add_done_callback(futures.discard)
            self._tasks.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            for future in self._futures.copy():
                future.cancel()
        self._tasks.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._futures: set[Future[Any]] = set()
        self._tasks = _Tasks()
        weakref.finalize(self, self._tasks.put, None).atexit = False


@contextmanager
def begin(function: Callable[[], Result], *, on_thread: bool) -> Iterator[Future[Result]]:
    """Run a function beside the block if `on_thread`, or else before it. It has ended when the block has."""
    if on_thread:
        with ThreadPool(1, "foveal-opener") as pool:
            yield pool.submit(function)
    else:
        (done := Future[Result]()).set_result(function())
        yield done


def _work(tasks: _Tasks) -> None:
    while task := tasks.get():
        future, function = task
        if future.set_running_or_notify_cancel():
            try:
                finish = partial(future.set_result, function())
            except BaseException as error:
                finish = partial(future.set_exception, error)
            del task, function  # before the caller wakes, so that it decides when the arguments are freed
            finish()
            del future, finish
        else:
            del task, function
    tasks.put(None)  # for the pool's next thread


def _reset_after_fork() -> None:
    """A forked child has none of its parent's threads."""
    _unfinished.clear()
    for pool in _pools:
        pool._reset()


# Python can abort the process if it stops a daemon thread that is inside native code.
atexit.register(lambda: wait(_unfinished.copy()))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
