"""How one page is read: once if all goes well, and in other ways if the model loops or runs out of tokens."""

from collections.abc import Generator
from dataclasses import dataclass, replace

from PIL import Image

from foveal.conversion import doubts
from foveal.conversion.elements import FURNITURE, Region
from foveal.conversion.ink import Ink, cropped
from foveal.conversion.markups import MARKUPS
from foveal.conversion.readings import Part, Reading
from foveal.errors import MediaError
from foveal.frontend.answers import CUT, Answer
from foveal.media import pictures
from foveal.media.pictures import Picture
from foveal.media.text_layers import TextLayer
from foveal.options import Detail

_MOST_SKIPS = 3  # of elements in which the model loops, on one page
_FAILURES = {
    "repetition": "The model repeated itself, and did so again when it was shown the page in another way.",
    "length": "The page needs more tokens than the model's context holds, even in two halves.",
}


@dataclass(frozen=True)
class Attempt:
    picture: Picture
    detail: Detail
    text_layer: str
    start: str = ""  # of the answer, which the model continues


class _BlankPageError(MediaError):
    """Ends a request before the vision encoder runs."""


class PageAttempts:
    """`run` yields each attempt, is sent its answer or thrown its error, and fills in `reading`."""

    def __init__(self, reading: Reading, picture: Picture, layer: TextLayer, detail: Detail) -> None:
        self._reading, self._picture, self._layer, self._detail = reading, picture, layer, detail
        self._markup = MARKUPS[reading.markup]
        self._is_faint = False
        self._unsure: list[str] = []

    def run(self) -> Generator[Attempt, Answer, None]:
        reading = self._reading
        # The page is checked on the thread that decodes it for the model, so it is decoded only once.
        checked = replace(self._picture, decode=self._decode_unless_blank, reducer=None)
        try:
            answer = yield from self._attempt(checked, self._detail)
        except _BlankPageError:
            return
        if answer.finish_reason in CUT and self._detail != "full":
            self._unsure = []
            answer = yield from self._attempt(self._picture, "full")
        if answer.finish_reason in CUT:
            self._unsure = []
            yield from self._read_in_another_way(in_halves=answer.finish_reason == "length")
        else:
            reading.parts = [Part(Region(), answer.content)]
        self._note_doubts()

    def _decode_unless_blank(self) -> Image.Image:
        ink = Ink(image := self._picture.decode())
        if ink.is_absent:
            raise _BlankPageError
        self._is_faint = ink.is_faint
        return image

    def _attempt(
        self, picture: Picture, detail: Detail, start: str = ""
    ) -> Generator[Attempt, Answer, Answer]:
        answer = yield Attempt(picture, detail, self._layer.text, start)
        confidences = doubts.number_confidences(answer.logprobs, self._markup)
        self._unsure += [number for number, confidence in confidences if confidence < doubts.SURE]
        return answer

    def _read_in_another_way(self, *, in_halves: bool) -> Generator[Attempt, Answer, None]:
        ink = Ink(page := self._picture.decode())
        for region in ink.halves() if in_halves else [ink.reframed()]:
            text = yield from self._read_past_loops(pictures.from_image(cropped(page, region)))
            self._reading.parts.append(Part(region, text))
        self._reading.warnings.append(
            "The page needed more tokens than the context holds, so its top and its bottom were read apart. "
            "If it has columns, check their order."
            if in_halves
            else "The model repeated itself, so it read the page again with other margins."
        )

    def _read_past_loops(self, picture: Picture) -> Generator[Attempt, Answer, str]:
        start = ""
        for _ in range(_MOST_SKIPS + 1):
            answer = yield from self._attempt(picture, "full", start)
            text = start + answer.content
            if answer.finish_reason not in CUT:
                return text
            failure = _FAILURES[answer.finish_reason]
            past = self._markup.past_loop(text) if answer.finish_reason == "repetition" else None
            if past is None:
                self._reading.error = f"{failure} Its text stops there."
                return text
            self._reading.error = f"{failure} The part that it could not read is kept as a figure."
            start = past
        self._reading.error = f"{_FAILURES['repetition']} Its text stops there."
        return start

    def _note_doubts(self) -> None:
        reading, elements = self._reading, self._reading.elements()
        text = "\n".join(each.plain_text for each in elements if each.label not in FURNITURE)
        if not reading.plain_text and self._is_faint:
            reading.parts = []
            reading.warnings.append("The page has only faint marks and no text, so it is taken as blank.")
        elif not reading.plain_text:
            kept = " It is kept as a figure." if elements else ""
            reading.warnings.append(f"The model found no text on the page, which is not blank.{kept}")
        elif self._is_faint and len(text) > 40:
            reading.warnings.append("The page is almost blank, so the model may have invented its text.")
        kept_numbers = set(doubts.numbers_in(text))
        reading.unsure_numbers = [each for each in dict.fromkeys(self._unsure) if each in kept_numbers]
        if self._layer.covers_page:
            reading.unmatched_numbers = doubts.unmatched_numbers(text, self._layer.text)
            reading.warnings += filter(None, [doubts.missed_text(reading.plain_text, self._layer.text)])
