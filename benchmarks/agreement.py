"""How closely each precision follows f32, when it is fed f32's answer token by token."""

import argparse
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

import foveal
from benchmarks.contestant import PROMPTS
from benchmarks.machine import describe_machine
from benchmarks.questions import Question, read_questions
from foveal.manifest import VISION
from foveal.options import DEFAULT_MODEL, Detail

_CALIBRATED = "-calibrated"


@dataclass(frozen=True)
class Case:
    prompt: str
    file: Path
    picture: Path | Image.Image


@dataclass(frozen=True)
class Reference:
    case: Case
    tokens: list[int]
    logprobs: np.ndarray  # [tokens, vocabulary]


def read_cases(files: Sequence[Path], prompts: Sequence[str]) -> Iterator[Case]:
    """A file of questions gives its own. Any other file is asked each of the prompts."""
    for file in files:
        asked = (
            read_questions(file)
            if file.suffix == ".jsonl"
            else [Question("", file, each, ()) for each in prompts]
        )
        yield from (Case(each.text, each.medium, each.picture()) for each in asked)


_encoded: dict[tuple[object, ...], foveal.EncodedMedium] = {}


def encoded(model: foveal.Model, case: Case, detail: Detail) -> foveal.EncodedMedium:
    """Several precisions have the same vision encoder, which takes most of the time."""
    pixels = case.picture if isinstance(case.picture, Path) else hash(case.picture.tobytes())
    key = (model._manifest.checksums[f"{VISION}.data"], pixels)
    if key not in _encoded:
        _encoded[key] = model.encode(case.picture, detail=detail)
    return _encoded[key]


def follow(model: foveal.Model, case: Case, tokens: Sequence[int], detail: Detail) -> np.ndarray:
    logits = np.stack(model._forced(case.prompt, [encoded(model, case, detail)], {"detail": detail}, tokens))
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)).astype(np.float32)


def references(cases: Sequence[Case], given: argparse.Namespace) -> Iterator[Reference]:
    exact = cache(lambda: foveal.load(given.model, precision="f32"))
    for case in tqdm(cases, "f32", disable=None):
        key = repr([given.model, given.detail, given.tokens, case.prompt]).encode() + case.file.read_bytes()
        kept = given.keep and given.keep / f"{hashlib.sha256(key).hexdigest()[:16]}.npz"
        if kept and kept.is_file():
            with np.load(kept) as arrays:
                yield Reference(case, arrays["tokens"].tolist(), arrays["logprobs"])
            continue
        options = {"detail": given.detail, "max_tokens": given.tokens, "temperature": 0}
        tokens = exact().generate(case.prompt, [encoded(exact(), case, given.detail)], **options).token_ids
        reference = Reference(case, tokens, follow(exact(), case, tokens, given.detail))
        if kept:
            given.keep.mkdir(parents=True, exist_ok=True)
            np.savez(kept, tokens=tokens, logprobs=reference.logprobs)
        yield reference


def compare(model: foveal.Model, expected: Sequence[Reference], detail: Detail) -> str:
    """A row's cells."""
    same, divergence = [], []
    for reference in tqdm(expected, disable=None):
        exact, ours = reference.logprobs, follow(model, reference.case, reference.tokens, detail)
        same += list(exact.argmax(axis=-1) == ours.argmax(axis=-1))
        divergence += list((np.exp(exact) * (exact - ours)).sum(axis=-1, dtype=np.float64))
    return f"{len(same):,} | {np.mean(same):.1%} | {np.mean(divergence):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        help="pictures, PDFs, videos, or JSON lines with `media` and `question`",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    parser.add_argument(
        "--precisions", nargs="*", default=["int8", "int4"], help=f"each may end in {_CALIBRATED}"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--detail", default="full")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--keep", type=Path, help="a directory that keeps f32's answers for the next run")
    given = parser.parse_args()

    expected = list(references(list(read_cases(given.files, given.prompts)), given))
    print(describe_machine(given.device), end="\n\n")
    print("| Precision | Positions | Same top token | Mean KL |\n|---|---|---|---|")
    for label in given.precisions:
        options = {"calibrate": True} if label.endswith(_CALIBRATED) else {}
        precision = label.removesuffix(_CALIBRATED)
        with foveal.load(given.model, precision=precision, device=given.device, **options) as model:
            print(f"| {label} | {compare(model, expected, given.detail)} |", flush=True)


if __name__ == "__main__":
    main()
