"""The ways in which a model may write an alternative. Its probability is the sum over them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.engine.alternatives import Alternative, starts_any
from foveal.engine.scoring import Path, Spelling
from foveal.engine.token_index import TokenIds, TokenIndex

_LABEL_ENDS = ".,;:!)\n"  # in a free answer, these show that a label is complete
_FIRST_LETTER = re.compile(r"[^\W\d_]")


def in_grammar(alternatives: Sequence[Alternative], index: TokenIndex, stops: list[int]) -> list[Spelling]:
    """Each alternative with its first letter in either case, up to what the grammar allows after it."""
    return [
        spelling
        for text, at in _variants([each.text for each in alternatives], [""]).items()
        for spelling in _spellings(at, alternatives[at]._replace(text=text), index, stops)
    ]


def as_free_answer(
    labels: Sequence[str], leads: Sequence[str], index: TokenIndex, stops: list[int]
) -> list[Spelling]:
    """Each label as a whole answer that no grammar shapes, such as " Cat." for "cat".

    `leads` is the white space with which such an answer can start.
    """
    variants = _variants(labels, leads)
    ordered, found = sorted(variants), list[Spelling]()
    for text, at in variants.items():
        # With the labels "1" and "1.5", a full stop after the 1 counts only if the answer then ends.
        shared = [end for end in _LABEL_ENDS if starts_any(ordered, text + end)]
        ends = "".join(end for end in _LABEL_ENDS if end not in shared)
        found += _spellings(at, Alternative(text, ends.encode(), may_end=True), index, stops)
        for longer in (text + end for end in shared if text + end not in variants):
            found += _spellings(at, Alternative(longer, may_end=True), index, stops)
    return found


def tokens_after(alternative: Alternative, index: TokenIndex, stops: list[int]) -> TokenIds:
    """The tokens which show that the alternative is complete."""
    controls = (*alternative.next_tokens, *(stops if alternative.may_end else ()))
    return index.any_of(alternative.next_bytes, controls)


def merged_ends(alternative: Alternative, tokens: Path, index: TokenIndex) -> TokenIds:
    """The tokens that hold both its last token and what follows, as one token holds `."` in JSON."""
    last = index.bytes_of(tokens[-1]) if tokens else b""
    exits = alternative.next_bytes if last else b""
    return np.concatenate([np.empty(0, np.int64), *(index.starting_with(last + bytes([e])) for e in exits)])


def _spellings(at: int, alternative: Alternative, index: TokenIndex, stops: list[int]) -> Iterator[Spelling]:
    tokens = index.spell(alternative.text)
    yield Spelling(at, tokens, tokens_after(alternative, index, stops))
    if len(merged := merged_ends(alternative, tokens, index)):
        yield Spelling(at, tokens[:-1], merged)


def _variants(texts: Sequence[str], leads: Sequence[str]) -> dict[str, int]:
    """Each variant, and the text that it counts for. Texts that differ only in case keep their case."""
    variants = {text: at for at, text in enumerate(texts)}
    alike = Counter(text.casefold() for text in texts)
    for at, text in enumerate(texts):
        swapped = _FIRST_LETTER.sub(lambda letter: letter[0].swapcase(), text, count=1)
        for cased in (text, swapped) if alike[text.casefold()] == 1 else (text,):
            for lead in leads:
                variants.setdefault(lead + cased, at)
    return variants
