"""A tokenizer that tells the template's control tokens from look-alikes that a user typed.

User text passes through `protect`, which marks each place where a control token could begin.
`encode` takes only unmarked control tokens as such. The whole prompt is still tokenised in one
call, so every other id is the one that transformers gives.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

from tokenizers import AddedToken

from foveal.errors import ModelError
from foveal.prompt.marks import MARKS, RESULT_MARKS, content_tags


class Tokenizer:
    """`slots` are further strings that only the template may write, though they need not be tokens.

    `framing` is text that mentions the model's control tokens, which tells them from its content tags.
    """

    def __init__(
        self, backend: Any, placeholders: Collection[str] = (), slots: Iterable[str] = (), framing: str = ""
    ) -> None:
        self._backend = backend
        for token in placeholders:
            required_id(backend, token)
            backend.add_special_tokens([token])
        controls = {id_: token for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        self.special_tokens: dict[int, str] = {id_: token.content for id_, token in controls.items()}
        self.content_tags = content_tags(self.special_tokens.values(), " ".join([framing, *placeholders]))

        # The backend reads every control token as text. A secret alias of each stands for the real one.
        secret = f"{secrets.randbits(64):020}"  # digits, since a template may change the case of a text
        self._mark = f"\ufdd0{secret}\ufdd1"
        self._aliases = {token.content: f"\ufdd2{secret}{id_}\ufdd3" for id_, token in controls.items()}
        self._real_ids: dict[int, int | None] = {}
        for id_, token in controls.items():
            alias = self._aliases[token.content]
            backend.add_tokens(
                [AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)]
            )
            self._real_ids[backend.token_to_id(alias)] = id_
        self.token_break = f"\ufdd2{secret}\ufdd3"  # takes no token, and lets none reach across it
        backend.add_tokens([AddedToken(self.token_break, normalized=False)])
        self._real_ids[backend.token_to_id(self.token_break)] = None
        backend.encode_special_tokens = True

        # Content tags are words of the model's questions and earlier answers, so a message may hold them.
        reserved = {*self._aliases.keys() - self.content_tags, *slots}
        started = _any_of({token[:end] for token in reserved for end in range(1, len(token))})
        first = _any_of({token[0] for token in reserved})
        # The next part of a message could finish a token that this one starts, also after a trim.
        self._typed = re.compile(rf"(?={first})(?={_any_of(reserved)}|{started}\s*\Z)")
        self._unmarked = re.compile(rf"(?={first})(?<!{self._mark}){_any_of(self._aliases)}")
        ordinary = {
            token.content for token in backend.get_added_tokens_decoder().values() if not token.special
        }
        self._ordinary_tag = re.compile(rf"(?={_any_of(ordinary & {*MARKS, *RESULT_MARKS})})<")

    def has_token(self, token: str) -> bool:
        return self._backend.token_to_id(token) is not None

    def token_id(self, token: str) -> int:
        return int(self._backend.token_to_id(token))

    def spellings(self, ids: Iterable[int]) -> list[str]:
        """Each token as the vocabulary spells it."""
        return [self._backend.id_to_token(each) for each in ids]

    def plain(self) -> str:
        """The tokenizer as JSON, for llguidance. It has no aliases.

        llguidance never takes an added token that is spelt like <td> for text. So those that are ordinary
        pieces of a SentencePiece vocabulary are listed only there.
        """
        described = json.loads(self._backend.to_str())
        pieces = described["model"]["vocab"] if described["model"].get("byte_fallback") else ()
        described["added_tokens"] = [
            each
            for each in described["added_tokens"]
            if each["id"] not in self._real_ids
            and (each["special"] or each["content"] in MARKS or each["content"] not in pieces)
        ]
        return json.dumps(described)

    def as_text(self, text: str, tokens: Iterable[str]) -> str:
        """Like `protect`, but only these tokens are kept as text."""
        return re.sub(f"(?={_any_of(tokens)})", self._mark, text)

    def protect(self, text: str) -> str:
        return self._typed.sub(self._mark, text)

    def protect_data(self, text: str) -> str:
        """Protect a tool's description, arguments or result, which may come from anywhere.

        Here tags such as </tool_response> stay text too, even where they are not special tokens.
        """
        return self.with_tags_as_text(self.protect(text))

    def with_tags_as_text(self, text: str) -> str:
        """The part of `protect_data` that `protect` leaves out, for data that go inside a message."""
        return self._ordinary_tag.sub(f"<{self.token_break}", text)

    def disguised(self, text: str, tags: Iterable[str]) -> str:
        """Keep a template from finding these tags in a protected text. They are still encoded as text."""
        for tag in tags:
            text = text.replace(self._mark + tag, tag[0] + self._mark + tag[1:])
        return text

    def with_marks_restored(self, text: str) -> str:
        """A template that writes text as ASCII JSON, or as Python does, escapes the marks in it too."""
        for mark in (self._mark, self.token_break):
            escaped = json.dumps(mark)[1:-1]
            text = text.replace(escaped, mark).replace(escaped.upper(), mark)
        return text

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "").replace(self.token_break, "")

    def split(self, text: str, slots: Iterable[str]) -> list[str]:
        """Cut `text` at each unmarked slot. The slots stay, at the odd indices."""
        return re.split(f"(?<!{self._mark})({_any_of(slots)})", text)

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a plain text, such as a BOS token."""
        text = self._unmarked.sub(lambda found: self._aliases[found[0]], text).replace(self._mark, "")
        ids = self._backend.encode(text, add_special_tokens=framed).ids
        return [real for id_ in ids if (real := self._real_ids.get(id_, id_)) is not None]

    def decode(self, ids: Sequence[int], *, controls: bool = False) -> str:
        # A vocabulary padded past the tokenizer's has ids with no text, and the aliases took some of them.
        known = [id_ for id_ in ids if id_ not in self._real_ids]
        return str(self._backend.decode(known, skip_special_tokens=not controls))

    def decode_without(self, hidden: Collection[int], ids: Sequence[int]) -> str:
        """Decode with every special token that is not `hidden`."""
        return self.decode([id_ for id_ in ids if id_ not in hidden], controls=True)


def required_id(backend: Any, token: str) -> int:
    if (id_ := backend.token_to_id(token)) is None:
        raise ModelError(f"The tokenizer lacks {token}. Check that it belongs to this model.")
    return int(id_)


def _any_of(strings: Iterable[str], depth: int = 32) -> str:
    """A pattern for the longest of `strings` that matches.

    Strings that start alike share that part of the pattern, which then compiles several times sooner.
    `depth` bounds the nesting of its groups, since `re` parses them recursively.
    """
    ordered = sorted(set(strings), reverse=True)  # each string comes before those that it starts with
    if len(ordered) < 2 or depth == 0:
        return "(?:" + ("|".join(map(re.escape, ordered)) if ordered else "(?!)") + ")"
    branches = []
    for _, group in groupby(ordered, lambda each: each[:1]):
        shared = commonprefix(alike := list(group))  # noqa: RUF071  (these are not paths)
        rests = [each.removeprefix(shared) for each in alike]
        branches.append(re.escape(shared) + (_any_of(rests, depth - 1) if any(rests) else ""))
    return "(?:" + "|".join(branches) + ")"
