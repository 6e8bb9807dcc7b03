"""What a prompt needs to know of a medium, apart from its pixels."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["image", "video"]
Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Outline:
    grid: tuple[int, int, int]  # time, height and width, in the family's unit: patches or tiles
    times: tuple[float, ...] = ()  # of each sampled frame, in seconds; empty for an image
    duration: float = 0.0

    @property
    def kind(self) -> Kind:
        return "video" if self.times else "image"
