"""Finds the places where a grammar offers a choice among fixed strings.

llguidance says only which tokens may come next. So the grammar's literals are collected, and the matcher is
led through them byte by byte. If it allows no other text, those that it allows are the alternatives. This
finds enums, unions of constants, optional keys and the names of tools alike.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, AnyStr, NamedTuple

import numpy as np

from foveal.engine.token_index import TokenIndex

_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?')
_IN_ESCAPE = re.compile(rb"(?<!\\)(?:\\\\)*\\(?:u[0-9a-f]{0,3})?\Z")
_MOST_EXITS = 32  # where more bytes than this may follow, the grammar allows free text
_MOST_BYTES = 30_000  # of one choice. Each takes a call of the matcher, during which no answer moves.


class TooManyAlternativesError(Exception):
    pass


class Alternative(NamedTuple):
    """A fixed string, and what the grammar allows after it."""

    text: str
    next_bytes: bytes = b""
    next_tokens: tuple[int, ...] = ()  # control tokens
    may_end: bool = False


class _Allowed(NamedTuple):
    next_bytes: bytes
    next_tokens: tuple[int, ...]
    may_end: bool


class Literals:
    """The fixed strings of a grammar, in each form in which an answer could hold them."""

    def __init__(self, lark: str, index: TokenIndex, stops: list[int]) -> None:
        self._index = index
        self._whole = {each.encode(errors="ignore") for each in _forms(lark)} - {b""}
        self._sorted = sorted(self._whole)
        self._bytes = np.array(list(index.of_byte), np.uint8)
        self._byte_tokens = np.array(list(index.of_byte.values()), np.int64)
        self._controls = np.setdiff1d(index.special, stops)

    def alternatives(self, matcher: Any) -> list[Alternative]:
        """The fixed strings of which one must come next. There are none if other text may come."""
        root = self._allowed(matcher)
        if root.next_tokens or not all(starts_any(self._sorted, bytes([each])) for each in root.next_bytes):
            return []
        below: dict[bytes, list[Alternative]] = {}  # for each text from which only fixed strings go on
        walked = list(islice(self._walk(matcher.deep_copy(), root), _MOST_BYTES + 1))
        if len(walked) > _MOST_BYTES:
            raise TooManyAlternativesError(
                f"The values of an enum take over {_MOST_BYTES:,} bytes, which is too many to score whole. "
                "From there on the answer is chosen token by token, so a value's first letters can decide "
                "which value is chosen."
            )
        for text, allowed in reversed(walked):
            longer = [below.pop(text + bytes([each]), []) for each in allowed.next_bytes]
            exits = bytes(each for each, found in zip(allowed.next_bytes, longer, strict=True) if not found)
            found = [each for some in longer for each in some]
            if found and text not in self._whole and _IN_ESCAPE.search(text):
                exits = b""  # they are other ways to escape the same character
            if not (exits or allowed.next_tokens or allowed.may_end):
                below[text] = found
            elif self._ends_at(text, exits):
                below[text] = [Alternative(text.decode(), exits, *allowed[1:]), *found]
        return below.get(b"", [])

    def _ends_at(self, text: bytes, exits: bytes) -> bool:
        """Whether a fixed string ends here, as opposed to a word or a number that only starts like one."""
        if not text:
            return not exits
        goes_on = text[-1:].isalnum() and any(bytes([each]).isalnum() for each in exits)
        return text in self._whole and len(exits) <= _MOST_EXITS and not goes_on

    def _walk(self, matcher: Any, root: _Allowed) -> Iterator[tuple[bytes, _Allowed]]:
        """Each start of a literal that the grammar allows, before any that it leads to."""
        pending, depth = [b""], 0
        while pending:
            if text := pending.pop():
                matcher.rollback(depth - len(text) + 1)
                matcher.consume_token(self._index.of_byte[text[-1]])
                depth = len(text)
            allowed = self._allowed(matcher) if text else root
            yield text, allowed
            longer = [text + bytes([each]) for each in allowed.next_bytes]
            known = [each for each in longer if starts_any(self._sorted, each)]
            if len(longer) - len(known) <= _MOST_EXITS:
                pending += known

    def _allowed(self, matcher: Any) -> _Allowed:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        of_bytes, of_controls = (
            mask[ids >> 3] >> (ids & 7) & 1 == 1 for ids in (self._byte_tokens, self._controls)
        )
        controls = tuple(self._controls[of_controls].tolist())
        return _Allowed(self._bytes[of_bytes].tobytes(), controls, matcher.is_accepting())


def starts_any(ordered: Sequence[AnyStr], start: AnyStr) -> bool:
    """Whether one of the sorted texts begins with `start`."""
    at = bisect_left(ordered, start)
    return at < len(ordered) and ordered[at].startswith(start)


def _forms(lark: str) -> Iterator[str]:
    """A token can end before a JSON value's space, before its quote or after it, so each starts a form.

    The closing quote is left out, since it usually shares a token with what follows.
    """
    for literal in {*_LITERAL.findall(lark), "true", "false", "null"}:
        if not literal.startswith('"'):
            yield from (literal, f" {literal}")
            continue
        with suppress(ValueError):  # quotes in a regular expression need not enclose a string
            yield (text := json.loads(literal))
            for body in (json.dumps(text, ensure_ascii=False)[1:-1], text.strip('"')):
                yield from (body, f'"{body}', f' "{body}')
