"""How closely each precision follows f32, when it is fed f32's answer token by token."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

import foveal
from benchmarks.contestant import DESCRIBE
from benchmarks.machine import describe_machine
from benchmarks.questions import read_questions
from foveal.engine.sampling import Logits
from foveal.options import DEFAULT_MODEL, Detail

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


def read_cases(questions: Path) -> Iterator[Case]:
    """Every question, and an open description of every file."""
    described = set()
    for question in read_questions(questions):
        yield Case("questions", question.text, picture := question.picture())
        if question.medium not in described:
            described.add(question.medium)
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
