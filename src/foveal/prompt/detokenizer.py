"""Token ids to text, piece by piece, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Collection, Mapping, Sequence

from foveal.prompt.stopping import StopStrings

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def last_character(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> Sequence[int]:
    """A few tokens at the end of `ids` that hold its last character, and do not start inside another.

    With byte fallback, one stray byte makes every byte token in a row with it decode as unfinished.
    """
    endings = (ids[-count:] for count in range(4, 8))  # a character has at most four bytes
    return next((each for each in endings if not decode(each).startswith(_UNFINISHED)), ids[-4:])


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str] = (),
        *,
        stop_token_ids: Collection[int] = (),
        include_stop: bool = False,
        hidden: Mapping[int, str] | None = None,
        after: Sequence[int] = (),
        trim: bool = False,
        located: Collection[int] = (),
    ) -> None:
        """The text continues the tokens `after`. `trim` drops one space from its start.

        `include_stop` keeps the stop string or stop token in the text, as vLLM does.
        `hidden` spells the special tokens that `decode` leaves out, for the stop strings that contain one.
        `token_ends` lists where in the text each token of `located` ends.
        """
        self.stopped = False
        self.token_ends: list[int] = []
        self._located = located
        self._length = 0  # of the text so far, with what is held back
        self._decode = decode
        self._stop_strings = StopStrings(stop, include=include_stop)
        self._stop_token_ids = stop_token_ids
        self._hidden = hidden or {}
        self._window = list(after)  # settled tokens, as context for spacing, then the unsettled ones
        self._settled = len(after)
        self._taken = len(decode(after))  # characters of the window's text that are already passed on
        self._trim = trim

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        strings, is_last = self._stop_strings, token in self._stop_token_ids
        if token in self._hidden:
            text = strings.push(self._hidden[token], hidden=True)
        elif is_last and not strings.include:
            text = ""
        else:
            text = strings.push(new := self._new_text(token))
            self._length += len(new)
            if token in self._located:
                self.token_ends.append(self._length)
        self.stopped = is_last or strings.found
        return text

    def flush(self) -> str:
        """The text held back when the answer ends. The bytes of an unfinished character are dropped."""
        return self._stop_strings.flush()

    def _new_text(self, token: int) -> str:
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
        return new
