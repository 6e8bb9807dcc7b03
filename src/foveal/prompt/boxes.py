"""The boxes that an answer names, in the pixels of the user's picture."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from foveal.media.outline import Size

_NUMBER = r"-?\d{1,9}(?:\.\d+)?"
_POINT = rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"
_OPEN = r"<(?:box|quad|\|box_start\||\|quad_start\|)>"
_CLOSE = r"<(?:/box|/quad|\|box_end\||\|quad_end\|)>"
_PARTS = re.compile(
    r"<(?:ref|\|object_ref_start\|)>(?P<label>(?:(?!<ref>|<\|object_ref_start\|>).)*?)<(?:/ref|\|object_ref_end\|)>"
    rf"|{_OPEN}\s*(?P<points>{_POINT}(?:\s*,\s*{_POINT})+)\s*{_CLOSE}"
    r"|(?P<object>\{)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Box:
    """A bounding box that an answer names."""

    label: str | None
    xyxy: tuple[int, int, int, int]  # left, top, right and bottom, in pixels of the upright image
    medium: int  # the image's position among all the media of the prompt, from 0


@dataclass(frozen=True)
class Canvas:
    """The picture that an answer's boxes refer to."""

    medium: int
    size: Size
    space: Size  # its width and height in the model's coordinates

    def boxes(self, text: str) -> tuple[Box, ...]:
        """`text` still has its control tokens."""
        return tuple(self._box(label, numbers) for label, numbers in _named(text))

    def _box(self, label: str | None, numbers: list[float]) -> Box:
        xs, ys = (
            [int(min(max(value, 0), span) * side / span) for value in numbers[axis::2]]
            for axis, (side, span) in enumerate(zip(self.size, self.space, strict=True))
        )
        return Box(label, (min(xs), min(ys), max(xs), max(ys)), self.medium)


def _named(text: str) -> Iterator[tuple[str | None, list[float]]]:
    """Each label with its corners, from tags or from JSON. A tagged label names the boxes right after it."""
    label, end = None, 0
    for found in _PARTS.finditer(text):
        if text[end : found.start()].strip():
            label = None
        end = found.end()
        if found["label"] is not None:
            label = found["label"].strip()
        elif found["points"]:
            yield label, [float(each) for each in re.findall(_NUMBER, found["points"])]
        else:
            match _object_at(text, found.start()):
                case {"bbox_2d": [float(), float(), float(), float()] as corners, **rest}:
                    name = rest.get("label", rest.get("text_content"))
                    yield name if isinstance(name, str) else None, list(corners)


def _object_at(text: str, start: int) -> dict[str, Any]:
    """Objects are read one by one, so a list that was cut short still gives its first boxes."""
    try:
        return dict(
            json.JSONDecoder(parse_int=float, parse_constant=str, strict=False).raw_decode(text, start)[0]
        )
    except (ValueError, RecursionError):
        return {}
