"""Qwen's tokenizers, for checkpoints that hold a bare vocabulary and no tokenizer.json."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from foveal.errors import ModelError

_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level vocabularies spell each byte as itself if it is visible, or else as the next letter past 255.
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_LETTERS = {byte: 256 + index for index, byte in enumerate(_HIDDEN)}


def from_merges(vocabulary: Path, merges: Path) -> Any:
    try:
        return _pipeline(models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{vocabulary} or {merges.name} is damaged: {error}.") from error


def from_tiktoken(text: str, name: object) -> Any:
    """Each line of `text` is a token's bytes in base64, and its rank."""
    try:
        lines = [line.split() for line in text.splitlines() if line.strip()]
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(_LETTERS): int(rank)
            for token, rank in lines
        }
    except ValueError as error:
        raise ModelError(f"{name} is not a tiktoken vocabulary: {error}. Fetch it again.") from error
    if (
        sorted(ranks.values()) != list(range(len(lines)))
        or set(pre_tokenizers.ByteLevel.alphabet()) - ranks.keys()
    ):
        raise ModelError(
            f"{name} is an incomplete vocabulary: it lacks some ranks or some bytes. Fetch it again."
        )
    merges = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    return _pipeline(models.BPE(ranks, list(filter(None, merges)), ignore_merges=True))


def _last_merge(token: str, ranks: Mapping[str, int]) -> tuple[str, str] | None:
    """The pair that BPE merges last to form `token`. tiktoken always merges the pair of lowest rank."""
    parts = list(token)
    while len(parts) > 2:
        rank, at = min((ranks.get(parts[at] + parts[at + 1], len(ranks)), at) for at in range(len(parts) - 1))
        if rank == len(ranks):
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 else None


def _pipeline(model: Any) -> Any:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
