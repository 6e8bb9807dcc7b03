"""Finds what a reader should check against the page: a misread number looks as right as any other."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from foveal.conversion.confidence import NUMBER, SURE_OF_NUMBER, Confidence
from foveal.conversion.elements import FURNITURE, Element, plain_text_of
from foveal.conversion.ink import Ink
from foveal.conversion.results import PageResult
from foveal.media.text_layers import TextLayer

_WORD = re.compile(r"[^\W\d_]{4,}")
_SPACE_IN_NUMBER = re.compile(r"(?<=\d) (?=\d|\. \d)|(?<=\d \.) (?=\d)")  # a formula is written as 1 2 . 5
_FEWEST_WORDS, _LEAST_WORD_SHARE = 20, 0.5
_MOST_UNREAD_INK = 0.25  # rules and borders lie in no box, and can be a sixth of a page's ink
_SHORT_TEXT = 12  # characters, as in a page number


def note_doubts(result: PageResult, confidences: Sequence[Confidence], ink: Ink, layer: TextLayer) -> None:
    """`confidences` are those of the answers in the result, and `ink` is that of the upright page."""
    elements = result.elements(upright=True)
    text, body = plain_text_of(elements), [each for each in elements if each.label not in FURNITURE]
    if not any(map(str.isalnum, text)):
        _note_no_text(result, ink, has_figure=any(each.label == "picture" for each in body))
    else:
        result.warnings += _warnings_about_text(result, text, elements, confidences, ink)

    unsure = (number for each in confidences for number, chance in each.numbers if chance < SURE_OF_NUMBER)
    body_text = plain_text_of(body)
    result.unsure_numbers = [each for each in dict.fromkeys(unsure) if each in body_text]
    if layer.covers_page:
        stored = Counter(_numbers_in(layer.text))
        result.unmatched_numbers = list(_numbers_of(body) - stored)
        result.missing_numbers = list(Counter(stored.keys()) - _numbers_of(elements))
        result.warnings += _missed_words(text, layer.text)


def _note_no_text(result: PageResult, ink: Ink, *, has_figure: bool) -> None:
    if has_figure and not ink.is_faint:
        result.warnings.append("The model found no text on the page, and took it for a figure.")
    elif not result.error:
        result.parts = []
        result.warnings.append(
            "The page has some marks, but the model found no text, so it is taken as blank."
        )


def _warnings_about_text(
    result: PageResult, text: str, elements: Sequence[Element], confidences: Sequence[Confidence], ink: Ink
) -> Iterator[str]:
    boxes = [each.box for item in elements for each in (item, *item.notes) if each.box]
    # Some markups give a box only to figures.
    has_text_boxes = any(
        each.box and each.label != "picture" for item in elements for each in (item, *item.notes)
    )
    if any(each.is_low for each in confidences) or (ink.is_faint and len(text) > 3 * _SHORT_TEXT):
        yield "The model could hardly read the page, and may have invented text. Is it handwritten, or faint?"
    if len(text) > _SHORT_TEXT and all(each.label in FURNITURE for each in elements):
        yield f"The model took all the text for a running header or footer, so it is left out: {text!r:.200}"
    if has_text_boxes and not result.error and (unread := ink.share_outside(boxes)) > _MOST_UNREAD_INK:
        yield f"The model may have missed something: {unread:.0%} of the page's ink is outside what it read."


def _numbers_of(elements: Iterable[Element]) -> Counter[str]:
    texts = (
        _SPACE_IN_NUMBER.sub("", each.text) if each.label == "formula" else each.plain_text
        for each in elements
    )
    return Counter(number for text in texts for number in _numbers_in(text))


def _numbers_in(text: str) -> list[str]:
    """In ASCII digits, whichever script the text has them in."""
    return NUMBER.findall(re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text))


def _missed_words(text: str, text_layer: str) -> Iterator[str]:
    wanted, found = (
        set(_WORD.findall(unicodedata.normalize("NFKC", each).casefold())) for each in (text_layer, text)
    )
    if len(wanted) >= _FEWEST_WORDS and len(wanted & found) < _LEAST_WORD_SHARE * len(wanted):
        yield (
            f"The model's text has only {len(wanted & found):,} of the {len(wanted):,} different words in "
            "the PDF's own text. The others may be in a figure, or the model missed them."
        )
