"""Progress bars. tqdm is slow to import, so loading a model and answering a short prompt do without it."""

import time
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

from foveal.progress import BAR_DELAY_S, log

Page = TypeVar("Page")

_LINE_EVERY_S = 30


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """A bar that appears only on a terminal, and only for work that takes over a second."""

    hidden = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.update(delay=BAR_DELAY_S, disable=self.hidden or None, leave=False)
        super().__init__(*arguments, **options)


class Hidden(Bar):
    hidden = True


def counted(pages: Iterable[Page], label: str, total: int) -> Generator[Page]:
    """Show the pages that are done and the time left: as a bar on a terminal, and otherwise as log lines."""
    started = logged = time.monotonic()
    # Pages end in bursts, so the estimate goes by the mean rate.
    with Bar(desc=label, total=total, unit="page", smoothing=0, mininterval=0, miniters=1) as progress:
        if total:
            progress.refresh()  # the first page can take a while
        for done, page in enumerate(pages, 1):
            progress.update()
            if progress.disable and done < total and (now := time.monotonic()) > logged + _LINE_EVERY_S:
                left = Bar.format_interval((now - started) * (total - done) / done)
                log.info("%s: %d of %d pages, about %s left.", label, done, total, left)
                logged = now
            yield page
