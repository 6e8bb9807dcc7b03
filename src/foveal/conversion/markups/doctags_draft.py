"""Guesses a page's DocTags from the regular form of the tags, and its words from the PDF's text layer."""

import re
from collections.abc import Callable

from foveal.engine.drafts import Draft

_LONGEST_END = 128  # characters, which hold an element's tag and its box
_HAS_BOX = re.compile(r"<(?!doctag|\w*ordered_list|[felux]cel|[cr]hed|srow|nl|loc_)\w+>\Z")
_IN_BOX = re.compile(r"(?P<done>(?:<loc_\d+>)*)(?P<begun><(?:l(?:o(?:c(?:_(?P<digits>\d*))?)?)?)?)\Z")
_CLOSED = re.compile(r"</(?P<name>\w+)>(?P<line_break>\n?)\Z")
_CELL_TAG = re.compile(r"<(?:fcel|[cr]hed)>\Z")
_BEFORE_NUMBER = re.compile(r" (?=[-+(<$€£]?\d)")
_AFTER_CURRENCY = re.compile(r"(?<=[$€£]) ")  # accounts set the sign apart, and the model does not
_TAG_PIECE = re.compile(r"</?\w+>")


class DocTagsDraft(Draft):
    def __init__(self, text_layer: str, encode: Callable[[str], list[int]]) -> None:
        super().__init__(text_layer, encode)
        self._end = ""  # of the answer, with its tags
        self._in_table = self._in_box = False
        self._row_tag = "<fcel>"  # that the last row began with

    @property
    def is_followed(self) -> bool:
        return self._tags_ahead() is not None or super().is_followed

    def add(self, token: int, piece: str) -> None:
        is_tag = bool(_TAG_PIECE.fullmatch(piece))
        if is_tag and self._end.endswith("<nl>"):
            self._row_tag = piece
        self._in_table = piece == "<otsl>" or (self._in_table and piece not in ("</otsl>", "<caption>"))
        self._in_box = self._in_box or bool(
            piece.startswith("<") and not is_tag and _HAS_BOX.search(self._end)
        )
        self._end = (self._end + piece)[-_LONGEST_END:]
        if is_tag or self._in_box:
            super().add(token, "\n")  # so that the next text is guessed with no space before it
            self._in_box = self._in_box and not is_tag and bool(_IN_BOX.search(self._end))
        else:
            super().add(token, piece)

    def guess(self, most: int) -> list[int]:
        if (tags := self._tags_ahead()) is not None:
            return self._encode(tags)[:most]
        return super().guess(most)

    def _tags_ahead(self) -> str | None:
        """What must or will probably come next, up to a coordinate. None where the page's text comes next."""
        if self._in_box and (box := _IN_BOX.search(self._end)):
            if not box["digits"]:
                return "<loc_"[len(box["begun"]) :]
            if box["done"].count("<") < 3:
                return "><loc_"
            return ">" if self._in_table else ">" + " ".join(self._rest(32).split()[:2])
        if _HAS_BOX.search(self._end):
            return "<loc_"
        if closed := _CLOSED.search(self._end):
            following = "<list_item>" if closed["name"] == "list_item" else "<text>"
            return "\n"[len(closed["line_break"]) :] + following + "<loc_"
        return None

    def _rest(self, length: int) -> str:
        """A table's row is one line of the text layer. A paragraph's lines are joined."""
        rest = super()._rest(length)
        if not self._in_table:
            return rest.replace("\n", " ")
        rest = _BEFORE_NUMBER.sub("<fcel>", _AFTER_CURRENCY.sub("", rest))
        rest = rest.replace("\n", f"<nl>{self._row_tag}")
        needs_cell = self._end.endswith(">") and not _CELL_TAG.search(self._end)
        return (self._row_tag if self._end.endswith("<nl>") else "<fcel>") + rest if needs_cell else rest
