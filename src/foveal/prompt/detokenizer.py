"""Token ids to text, piece by piece, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str] = (),
        *,
        after: Sequence[int] = (),
        trim: bool = False,
    ) -> None:
        """The text continues the tokens `after`. `trim` drops one space from its start."""
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._window = list(after)  # settled tokens, as context for spacing, then the unsettled ones
        self._settled = len(after)
        self._taken = len(decode(after))  # characters of the window's text that are already passed on
        self._held = ""  # text that may turn out to start a stop string
        self._trim = trim

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        new = whole[self._taken :]
        self._taken += len(new)
        if new and whole == text:
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._taken = len(self._decode(self._window))
        if new and self._trim:
            new, self._trim = new.removeprefix(" "), False
        return self._release(new)

    def flush(self) -> str:
        """The text held back when the answer ends. The bytes of an unfinished character are dropped."""
        held, self._held = self._held, ""
        return held

    def _release(self, new: str) -> str:
        text = self._held + new
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
