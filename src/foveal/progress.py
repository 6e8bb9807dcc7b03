"""Progress on standard error: bars on a terminal, and lines through the `foveal` logger."""

import logging
from typing import NoReturn

from tqdm import tqdm

log = logging.getLogger("foveal")


def bar(label: str, total: int) -> "tqdm[NoReturn]":
    """A bar that appears only on a terminal, and only for work that takes over a second."""
    return tqdm(
        desc=label,
        total=total,
        delay=1,
        disable=None,
        leave=False,
        bar_format="{desc} {percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}",
    )
