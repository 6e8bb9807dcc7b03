"""Progress on standard error: bars on a terminal, and lines through the `foveal` logger."""

import logging
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("foveal")


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """A bar that appears only on a terminal, and only for work that takes over a second."""

    hidden = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.update(delay=1, disable=self.hidden or None, leave=False)
        super().__init__(*arguments, **options)


class Hidden(Bar):
    hidden = True


def bar(label: str, total: int) -> Bar:
    return Bar(
        desc=label, total=total, bar_format="{desc} {percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}"
    )
