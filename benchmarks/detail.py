"""What `--detail auto` saves and what it costs, beside `full`, on questions with known answers."""

import argparse
import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from tqdm import tqdm

import foveal
from benchmarks.machine import describe_machine
from benchmarks.questions import Question, generated_questions, read_questions
from foveal.options import DEFAULT_MODEL

SMALL = 512  # pixels to the longest side
BRIEF = " Answer briefly."


@dataclass(frozen=True)
class Outcome:
    kind: str
    small: bool
    right: tuple[bool, bool]  # with full, and with auto
    sooner: float | None  # None where an earlier question had left the picture in a cache


def ask(model: foveal.Model, question: Question, first: bool) -> Outcome:
    picture = question.medium if question.is_video else question.picture()
    full, auto = (
        model.generate(question.text + BRIEF, [picture], detail=detail, max_tokens=32, temperature=0)
        for detail in ("full", "auto")
    )
    small = isinstance(picture, Path) and not question.is_video and max(Image.open(picture).size) <= SMALL
    right = question.is_answered(full.text), question.is_answered(auto.text)
    cached = auto.cached_tokens > auto.prompt_tokens / 2  # it saw what full had just seen
    sooner = 1 if cached else full.timings.first_token_s / auto.timings.first_token_s
    return Outcome(question.kind, small, right, sooner if first else None)


def sign_test(lost: int, gained: int) -> float:
    """The chance of losing that many or more, if a changed answer were as likely to be a gain."""
    changed = lost + gained
    return sum(math.comb(changed, count) for count in range(lost, changed + 1)) / 2**changed


def row(label: str, outcomes: Sequence[Outcome]) -> str:
    rights = [each.right for each in outcomes]
    lost, gained = rights.count((True, False)), rights.count((False, True))
    full, auto = map(sum, zip(*rights, strict=True))
    sooner = statistics.median(each.sooner for each in outcomes if each.sooner)
    cells = [
        label,
        len(outcomes),
        full,
        auto,
        lost,
        gained,
        f"{sign_test(lost, gained):.2g}",
        f"{sooner:.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, nargs="?", help="JSON lines: media, question and answers")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pictures", type=int, default=22, help="generated, of each kind")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, foveal.load(given.model) as model:
        questions = [*read_questions(given.questions)] if given.questions else []
        questions += generated_questions(Path(scratch), given.pictures)
        media = [each.medium for each in questions]
        outcomes = [
            ask(model, each, first=media.index(each.medium) == at)
            for at, each in enumerate(tqdm(questions, disable=None))
        ]
    kinds = dict.fromkeys(each.kind for each in outcomes)
    groups = {kind: [each for each in outcomes if each.kind == kind] for kind in kinds}
    groups |= {f"at most {SMALL} pixels": [each for each in outcomes if each.small], "all": outcomes}
    print(f"{describe_machine()}\n")
    print("| Media | Questions | Right, full | Right, auto | Lost | Gained | p | Times sooner |")
    print("|" + "---|" * 8)
    print(*(row(label, group) for label, group in groups.items() if group), sep="\n")


if __name__ == "__main__":
    main()
