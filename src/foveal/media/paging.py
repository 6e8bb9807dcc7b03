"""Which pages of a document a request wants, and the password that opens it."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Annotated

from pydantic import BaseModel, Field, PlainValidator

from foveal.errors import MediaError

MAX_SHOWN_PAGES = 2048  # of one document, in a prompt

_RANGE = re.compile(r"(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?)?")
_FORM = "pages count from 1, as in 3 or 1-4,9 or 5- (page 5 to the end)"

Ranges = tuple[tuple[int, int | None], ...]  # the first and last page of each; None means the document's end


def _ranges(given: object) -> Ranges | None:
    match given:
        case None:
            return None
        case str():
            return tuple(_range(each.strip()) for each in given.split(","))
        case range(step=1) if given:
            return (_range(f"{given.start}-{given[-1]}"),)
        case Integral():
            return (_range(str(given)),)
        case Iterable() if not isinstance(given, bytes | dict) and (numbers := list(given)):
            return tuple(_range(str(each)) for each in numbers)
    raise ValueError(_FORM)


def _range(text: str) -> tuple[int, int | None]:
    if (found := _RANGE.fullmatch(text)) is None:
        raise ValueError(_FORM)
    first = int(found[1])
    last = int(found[3]) if found[3] else None if found[2] else first
    if first < 1 or (last is not None and last < first):
        raise ValueError(_FORM)
    return first, last


class Paging(BaseModel):
    pages: Annotated[Ranges | None, PlainValidator(_ranges)] = None
    password: Annotated[str | None, Field(repr=False, min_length=0)] = None  # this checks its Unicode

    def up_to(self, count: int) -> "Paging | None":
        """Without the pages past the last of `count`. None if that leaves no page."""
        if self.pages is None:
            return self
        ranges = tuple((first, last and min(last, count)) for first, last in self.pages if first <= count)
        return self.model_copy(update={"pages": ranges}) if ranges else None

    def indices(self, count: int, name: str, *, for_prompt: bool = True) -> list[int]:
        """The selected pages, counted from 0, in the order given and without duplicates."""
        chosen: dict[int, None] = {}
        for first, last in self.pages or [(1, None)]:
            if (highest := last or first) > count:
                raise MediaError(f"{name} has no page {highest:,}: its last is {count:,}. Change --pages.")
            chosen |= dict.fromkeys(range(first - 1, last or count))
            if for_prompt and len(chosen) > MAX_SHOWN_PAGES:
                raise MediaError(
                    f"{name} has {count:,} pages, and a prompt takes up to {MAX_SHOWN_PAGES:,} of them. "
                    "Choose fewer with --pages, or use foveal convert or foveal index."
                )
        return list(chosen)
