"""Finds stop strings in a stream of text, and holds back what may turn out to start one."""

from collections.abc import Sequence
from typing import NamedTuple


class _Character(NamedTuple):
    value: str
    hidden_token: str  # the special token that it belongs to, if that is left out of the answer


class StopStrings:
    """A special token that is left out of the answer still counts for the stop strings that contain it."""

    def __init__(self, strings: Sequence[str] = (), *, include: bool = False) -> None:
        """With `include`, the answer ends after the stop string instead of before it."""
        self.include = include
        self.found = False
        self._strings = strings
        self._held: list[_Character] = []

    def push(self, text: str, *, hidden: bool = False) -> str:
        """Return the text that is now final. A `hidden` text is one special token, and is never returned."""
        self._held += [_Character(each, text if hidden else "") for each in text]
        matches, cut = [], len(self._held)
        for stop in self._strings:
            places = [at for at, each in enumerate(self._held) if each.hidden_token in stop]
            seen = "".join(self._held[at].value for at in places)
            if (start := seen.find(stop)) >= 0:
                matches.append((places[start + len(stop) - 1] + 1, places[start]))
            starts = (place for at, place in enumerate(places) if stop.startswith(seen[at:]))
            cut = min(cut, next(starts, cut))
        if matches:
            end, start = min(matches)
            self.found, self._held = True, self._held[: end if self.include else start]
            return self.flush()
        return self._release(cut)

    def flush(self) -> str:
        """Return the text that was held back."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return "".join(each.value for each in released if not each.hidden_token)
