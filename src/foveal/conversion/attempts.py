"""How one page is read: once if all goes well, and in other ways if the model cannot read it as it is."""

import re
from bisect import bisect_right
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from PIL import Image

from foveal.conversion.confidence import SURE_OF_TEXT, Confidence
from foveal.conversion.doubts import note_doubts
from foveal.conversion.elements import UNREAD_TABLE, Region
from foveal.conversion.ink import Ink, cropped
from foveal.conversion.markups import MARKUPS
from foveal.conversion.results import PageResult, Part
from foveal.errors import MediaError
from foveal.frontend.answers import CUT, Answer, Logprob
from foveal.media import pictures
from foveal.media.pictures import Picture
from foveal.media.text_layers import TextLayer
from foveal.notices import collected_warnings
from foveal.options import Detail

_MOST_SKIPS = 3  # of elements in which the model loops, on one page
_CLEARLY_SURER, _CERTAIN = 0.03, 0.95  # in mean probability
_FEWEST_LETTERS = 20
_REPEATS = re.compile(r"(.+?)\1{3,}", re.DOTALL)
_LOOPED = "The model repeated itself, and did so again when it was shown the page in another way."
_STOPS = "The text stops there, and may be wrong before it."
_FIGURE = "The part that it could not read is treated as a figure."
# For each way in which an answer can fail: what is said if another attempt mends it, and if none does.
_MESSAGES = {
    "repetition": (
        "The model repeated itself, so it read the page again with other margins.",
        f"{_LOOPED} {_STOPS}",
    ),
    "length": (
        "The page needed more tokens than the context holds, so its top and its bottom were read separately. "
        "If it has columns, check their order.",
        f"The page needs more tokens than the model's context holds, even in two halves. {_STOPS}",
    ),
    "empty table": (
        "The model left a table empty, so it read the page again with other margins.",
        f"The model left a table empty, twice. {_FIGURE}",
    ),
}


@dataclass(frozen=True)
class Attempt:
    picture: Picture
    detail: Detail
    text_layer: str
    start: str = ""  # of the answer, which the model continues


@dataclass(frozen=True)
class _Outcome:
    text: str
    fault: str | None  # a key of _MESSAGES, if the text is incomplete
    confidences: list[Confidence]  # of each answer that the text is made of
    has_gaps: bool = False  # an element that looped was made a figure

    @property
    def confidence(self) -> float:
        return self.confidences[0].text or 0.0

    def reads_better_than(self, other: "_Outcome") -> bool:
        """Being sure of a few words does not count, since a page's number reads well in any direction."""
        if self.fault == "repetition":
            return False
        enough = _FEWEST_LETTERS if other.fault else other.confidences[0].letters / 2
        is_surer = self.confidence > max(other.confidence + _CLEARLY_SURER, SURE_OF_TEXT)
        return is_surer and self.confidences[0].letters >= enough


_Steps = Generator[Attempt, Answer, _Outcome]


class _BlankPageError(MediaError):
    """Ends a request before the vision encoder runs."""


class PageAttempts:
    """`run` yields each attempt, is sent its answer or thrown its error, and fills in `result`."""

    def __init__(self, result: PageResult, picture: Picture, layer: TextLayer, detail: Detail) -> None:
        self._result, self._picture, self._layer, self._detail = result, picture, layer, detail
        self._markup = MARKUPS[result.markup]

    @cached_property
    def _ink(self) -> Ink:
        """Usually set when the page is decoded for the model, which a page in the vision cache is not."""
        return Ink(self._picture.decode())

    def run(self) -> Generator[Attempt, Answer, None]:
        # The page is checked on the thread that decodes it for the model, so it is decoded only once.
        checked = replace(self._picture, decode=self._decode_unless_blank, reducer=None)
        with suppress(_BlankPageError):
            outcome = yield from self._attempt(checked, self._detail)
        if self._ink.is_absent:
            if self._layer.text:
                self._result.warnings.append(
                    "The PDF has a text layer for this page, but the page shows no text."
                )
            return
        if outcome.fault and self._detail != "full":
            outcome = yield from self._attempt(self._picture, "full")
        outcome = yield from self._upright(outcome)
        outcomes = (yield from self._recovered(outcome)) if outcome.fault else {Region(): outcome}
        self._result.parts = [
            Part(region, _without_repeats(each.text) if each.fault == "repetition" else each.text)
            for region, each in outcomes.items()
        ]
        confidences = [each for outcome in outcomes.values() for each in outcome.confidences]
        note_doubts(self._result, confidences, self._ink, self._layer)

    def _decode_unless_blank(self) -> Image.Image:
        with collected_warnings() as warnings:
            self._ink = Ink(image := self._picture.decode())
        if self._ink.is_absent:
            self._result.warnings += warnings  # a missing font may be the reason
            raise _BlankPageError
        return image

    def _attempt(self, picture: Picture, detail: Detail = "full", start: str = "") -> _Steps:
        answer = yield Attempt(picture, detail, self._layer.text, start)
        if answer.finish_reason in CUT:
            fault: str | None = answer.finish_reason
        else:
            is_empty = (each.kind == UNREAD_TABLE for each in self._markup.elements(answer.content))
            fault = "empty table" if any(is_empty) else None
        return _Outcome(start + answer.content, fault, [Confidence.of(_own_tokens(answer), self._markup)])

    def _upright(self, best: _Outcome) -> _Steps:
        """Turn a page that lies on its side, or that reads badly, and keep the way that reads best."""
        reads_badly = best.confidences[0].is_low or (best.fault and not best.confidence)
        rotations = (270, 90) if self._ink.has_vertical_lines else (180,) if reads_badly else ()
        if not rotations:
            return best
        stored = self._picture.decode()
        for rotation in rotations:
            turned = stored.rotate(rotation, expand=True)
            outcome = yield from self._attempt(picture := pictures.from_image(turned))
            if outcome.reads_better_than(best):
                best, self._result.rotation = outcome, rotation
                self._picture, self._ink = picture, Ink(turned)
                if outcome.confidence > _CERTAIN:
                    break
        return best

    def _recovered(self, first: _Outcome) -> Generator[Attempt, Answer, dict[Region, _Outcome]]:
        """Read a page again whose answer has a fault. Returns the outcome for each of its regions."""
        assert first.fault is not None
        page, outcomes = self._picture.decode(), {}
        for region in self._ink.halves() if first.fault == "length" else [self._ink.reframed()]:
            outcomes[region] = yield from self._read_past_loops(pictures.from_image(cropped(page, region)))
        if any(each.fault for each in outcomes.values()):
            if self._variety(first) > sum(map(self._variety, outcomes.values())):
                outcomes = {Region(): first}
            _, self._result.error = _MESSAGES[next(each.fault for each in outcomes.values() if each.fault)]
        elif any(each.has_gaps for each in outcomes.values()):
            self._result.error = f"{_LOOPED} {_FIGURE}"
        else:
            self._result.warnings.append(_MESSAGES[first.fault][0])
        return outcomes

    def _read_past_loops(self, picture: Picture) -> _Steps:
        outcome = yield from self._attempt(picture)
        for _ in range(_MOST_SKIPS):
            if outcome.fault != "repetition" or (start := self._markup.past_loop(outcome.text)) is None:
                break
            rest = yield from self._attempt(picture, start=start)
            outcome = _Outcome(rest.text, rest.fault, outcome.confidences + rest.confidences, has_gaps=True)
        return outcome

    def _variety(self, outcome: _Outcome) -> int:
        """How far an answer got, in different words."""
        return len(set(self._markup.without_tags(outcome.text).split()))


def _own_tokens(answer: Answer) -> Sequence[Logprob]:
    """Without the token that ended the answer, and without a loop's repeats, which the model is sure of."""
    if answer.finish_reason not in CUT:
        return answer.logprobs[:-1]
    kept = _without_repeats("".join(each.token for each in answer.logprobs))
    return answer.logprobs[
        : bisect_right(list(accumulate(len(each.token) for each in answer.logprobs)), len(kept))
    ]


def _without_repeats(text: str) -> str:
    """Keeps one of the repeats at the end of a text that looped."""
    loop = _REPEATS.match(text[::-1])
    return text[: len(loop[1]) - len(loop[0])] if loop else text
