"""How the process ends on Ctrl-C: soon, with the exit code 130, and with no traceback."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

INTERRUPTED = 130  # as a shell reports SIGINT
_GRACE_S = 2  # for threads to end, and for libraries to clean up
_UNWINDING_S = 4  # for an interrupt to get from where it was raised to whoever catches it


def run_interruptibly(command: Callable[[], None]) -> None:
    """Ctrl-C raises KeyboardInterrupt as usual, so that drafts are removed and a chat can go on."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        command()  # a background job ignores Ctrl-C
        return
    signal.signal(signal.SIGINT, _on_interrupt)
    sys.unraisablehook = _on_unraisable
    try:
        command()
    except BaseException as error:
        if not _comes_from_interrupt(error):
            raise
        exit_soon(INTERRUPTED)
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGINT, lambda *_: exit_now(INTERRUPTED))  # nothing is left to unwind


def exit_soon(code: int) -> None:
    """Python waits for every thread before it exits. This limits that wait."""
    _call_later(_GRACE_S, lambda: exit_now(code))


def exit_now(code: int) -> NoReturn:
    """Exit without unwinding. Worker processes would outlive this one, so they are ended first."""
    try:
        if psutil := sys.modules.get("psutil"):  # a model imports it before it starts any worker
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    finally:
        os._exit(code)


def _on_interrupt(_signal: int, _frame: FrameType | None) -> None:
    # An extension module that is interrupted in its import may print, fail in another way, or go on.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not run_interruptibly.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            exit_now(INTERRUPTED)
        frame = frame.f_back
    _call_later(_UNWINDING_S, _exit_if_still_unwinding)
    raise KeyboardInterrupt


def _exit_if_still_unwinding() -> None:
    """A library's clean-up can wait for ever, as the hub's client does for a download that has stalled."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    if _comes_from_interrupt(handled[1] if isinstance(handled, tuple) else handled):  # a tuple until 3.12
        exit_now(INTERRUPTED)


def _call_later(seconds: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """In a finalizer or a callback from C, Python would print the interrupt and then ignore it."""
    if _comes_from_interrupt(unraisable.exc_value):
        exit_now(INTERRUPTED)
    sys.__unraisablehook__(unraisable)


def _comes_from_interrupt(error: BaseException | None) -> bool:
    """Libraries wrap it in errors of their own, and typer in an exit."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
