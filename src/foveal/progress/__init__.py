"""Progress on standard error: bars on a terminal, and lines through the `foveal` logger."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from foveal.progress.bars import Bar

log = logging.getLogger("foveal")

BAR_DELAY_S = 1  # work that ends sooner shows no bar


def bar(label: str, total: int) -> "Bar":
    from foveal.progress.bars import Bar

    return Bar(
        desc=label, total=total, bar_format="{desc} {percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}"
    )


class LateBar:
    """A `bar` for work that is usually quick. It is made only when it is about to appear."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._started = label, total, time.time()
        self._bar: Bar | None = None

    def show(self, done: int) -> None:
        if self._bar is None and time.time() - self._started >= BAR_DELAY_S and _has_display():
            self._bar = bar(self._label, self._total)
            self._bar.start_t = self._bar.last_print_t = self._started
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _has_display() -> bool:
    """Whether this is a terminal or a notebook."""
    return "ipykernel" in sys.modules or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
