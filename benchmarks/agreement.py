"""How closely each precision follows f32, when it is fed f32's answer token by token."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pypdfium2
from PIL import Image
from tqdm import tqdm

import foveal
from benchmarks.machine import describe_machine
from foveal.engine.sampling import Logits
from foveal.options import DEFAULT_MODEL, Detail

DESCRIBE = "Describe this image in detail."
MAX_TOKENS = 64


@dataclass(frozen=True)
class Case:
    kind: str
    prompt: str
    picture: Path | Image.Image


@dataclass(frozen=True)
class Reference:
    case: Case
    tokens: list[int]
    logits: Logits  # [tokens, vocabulary]


def as_picture(path: Path, question: str) -> Path | Image.Image:
    """A PDF gives the page that the question names, or its first. A video gives its middle frame."""
    if path.suffix == ".pdf":
        named = re.search(r"page (\d+)", question)
        with pypdfium2.PdfDocument(path) as document:
            document.init_forms()
            return document[int(named[1]) - 1 if named else 0].render(scale=2).to_pil().copy()
    if path.suffix in (".mp4", ".mov", ".webm"):
        with av.open(path) as video:
            frames = list(video.decode(video=0))
        frame = frames[len(frames) // 2]
        return frame.to_image().rotate(frame.rotation, expand=True)
    return path


def read_cases(questions: Path) -> Iterator[Case]:
    """Every question, and an open description of every file."""
    described = set()
    for line in map(json.loads, questions.read_text(encoding="utf-8").splitlines()):
        picture = as_picture(questions.parent / line["media"], line["question"])
        yield Case("questions", line["question"], picture)
        if line["media"] not in described:
            described.add(line["media"])
            yield Case("descriptions", DESCRIBE, picture)


def follow(model: foveal.Model, case: Case, tokens: Sequence[int], detail: Detail) -> Logits:
    return np.stack(model._forced(case.prompt, [case.picture], {"detail": detail}, tokens))


def references(model: foveal.Model, cases: Sequence[Case], detail: Detail) -> Iterator[Reference]:
    for case in tqdm(cases, "f32", disable=None):
        answer = model.generate(
            case.prompt, [case.picture], detail=detail, max_tokens=MAX_TOKENS, temperature=0
        )
        yield Reference(case, answer.token_ids, follow(model, case, answer.token_ids, detail))


def log_softmax(logits: Logits) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def compare(model: foveal.Model, expected: Sequence[Reference], detail: Detail) -> Iterator[str]:
    """Table cells for the questions, the descriptions and both."""
    kinds, same, divergence = [], [], []
    for reference in tqdm(expected, disable=None):
        logits = follow(model, reference.case, reference.tokens, detail)
        exact, ours = log_softmax(reference.logits), log_softmax(logits)
        kinds += [reference.case.kind] * len(logits)
        same += list(exact.argmax(axis=-1) == ours.argmax(axis=-1))
        divergence += list((np.exp(exact) * (exact - ours)).sum(axis=-1))
    for kind in ("questions", "descriptions", "all"):
        chosen = np.array([kind in (each, "all") for each in kinds])
        share, mean = np.array(same)[chosen].mean(), np.array(divergence)[chosen].mean()
        yield f"{kind} | {chosen.sum():,} | {share:.1%} | {mean:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON lines with `media` and `question`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precisions", nargs="+", default=["int8", "int4"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--detail", default="full")
    arguments = parser.parse_args()

    with foveal.load(arguments.model, precision="f32") as model:
        expected = list(references(model, list(read_cases(arguments.questions)), arguments.detail))
    print(describe_machine(arguments.device), end="\n\n")
    print("| Precision | Prompts | Positions | Same top token | Mean KL |\n|---|---|---|---|---|")
    for precision in arguments.precisions:
        with foveal.load(arguments.model, precision=precision, device=arguments.device) as model:
            for cells in compare(model, expected, arguments.detail):
                print(f"| {precision} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
