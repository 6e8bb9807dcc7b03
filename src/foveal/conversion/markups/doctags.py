"""DocTags: each element of a page is a tag with its box, and tables are in OTSL."""

import re
from collections import Counter
from collections.abc import Callable

from foveal.conversion.elements import Element
from foveal.conversion.markups.doctags_draft import DocTagsDraft
from foveal.conversion.markups.doctags_parser import BOX, TAG, parse
from foveal.conversion.markups.markup import Markup
from foveal.engine.drafts import Draft
from foveal.engine.job import LoopDetector

_MOST_USES_OF_A_BOX = 4
_NEWEST_BOX = re.compile(rf"({BOX})\Z")
_OPENING = re.compile(rf"<(?P<name>\w+)>(?P<box>{BOX})")
_NOT_BODY_TEXT = re.compile(rf"<(page_header|page_footer)>.*?</\1>|(?<=\d>)<[a-z_]+>|{TAG.pattern}")


class DocTags(Markup):
    def elements(self, answer: str) -> list[Element]:
        return parse(answer)

    def without_tags(self, answer: str) -> str:
        return _NOT_BODY_TEXT.sub(lambda found: " " * len(found[0]), answer)

    def draft(self, text_layer: str, encode: Callable[[str], list[int]]) -> Draft:
        return DocTagsDraft(text_layer, encode)

    def loop_detectors(self) -> list[LoopDetector]:
        return [_SameBox()]

    def past_loop(self, answer: str) -> str | None:
        """The element that looped becomes a picture or an empty table, so it is kept as a figure."""
        openings = list(_OPENING.finditer(answer))
        if not openings or f"</{openings[-1]['name']}>" in answer[openings[-1].end() :]:
            return None
        *earlier, last = openings
        if any(each["box"] == last["box"] for each in earlier):
            return None  # the loop is one of whole elements, which no box holds
        if last["name"] == "otsl":  # after a picture, the model would try the table again
            return f"{answer[: last.end()]}<ecel><nl></otsl>"
        return f"{answer[: last.start()]}<picture>{last['box']}</picture>"


class _SameBox:
    """A model that has lost its place can write ever new text, such as a count, into one box."""

    def __init__(self) -> None:
        self._end, self._uses = "", Counter[str]()

    def __call__(self, token: int, piece: str) -> bool:
        self._end = (self._end + piece)[-64:]
        if ">" not in piece or not (box := _NEWEST_BOX.search(self._end[: self._end.rindex(">") + 1])):
            return False
        self._uses[box[1]] += 1
        return self._uses[box[1]] > _MOST_USES_OF_A_BOX
