"""What conversion needs to know about a markup."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from foveal.conversion.elements import Element, Region
from foveal.engine.drafts import Draft
from foveal.engine.job import LoopDetector

# Saves the figure in a box of the page that the model saw, and gives a link to it. None if it is not saved.
FigureLinks = Callable[[Region], str | None]


class Markup(ABC):
    @abstractmethod
    def elements(self, answer: str) -> list[Element]:
        """The page's elements in reading order. No text is dropped, even from an answer that is malformed."""

    def as_markdown(self, answer: str, links: FigureLinks = lambda box: None) -> str | None:
        """The answer's own Markdown, if that is its markup."""
        return None

    def without_tags(self, answer: str) -> str:
        """The answer with all but the page's own text blanked out, so that each character keeps its place."""
        return answer

    def draft(self, text_layer: str, encode: Callable[[str], list[int]]) -> Draft | None:
        return Draft(text_layer, encode) if text_layer else None

    def loop_detectors(self) -> list[LoopDetector]:
        """For loops that are no exact repetition, and that only this markup shows."""
        return []

    def past_loop(self, answer: str) -> str | None:
        """For an answer that looped: a start from which the model can read the rest of the page, if any."""
        return None
