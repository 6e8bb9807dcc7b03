"""How often a label is right when whole labels are scored, and when they are chosen token by token.

The pictures are model-labelled: a model looked at each, and no person has checked. They come from a folder of
test media, and from the samples of scikit-image, scikit-learn and Matplotlib, which must be installed.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tqdm import tqdm

import foveal
from benchmarks.detail import sign_test
from benchmarks.questions import Question
from foveal.frontend import generation
from foveal.options import DEFAULT_MODEL
from foveal.prompt.grammars import of_choices


class Picture(NamedTuple):
    path: str  # from the folder of test media, or from a package if it starts with the package's name
    category: str | None  # None where no category clearly fits
    subject: str


# These were looked at while the scoring was designed.
DEVELOPMENT = [
    Picture("images/cat.png", "animal", "cat"),
    Picture("images/elephant_progressive.jpg", "animal", "elephant"),
    Picture("images/fox.avif", "animal", "fox statue"),
    Picture("images/example.heic", "landscape", "canal"),
    Picture("images/exif_landscape_1.jpg", "landscape", "waterfall"),
    Picture("images/coffee.webp", "food", "cup of coffee"),
]
HELD_OUT = [
    Picture("images/rocket.jpg", "vehicle", "rocket"),
    Picture("images/blossom_alpha.png", "plant", "flower"),
    Picture("images/chart.png", "diagram", "bar chart"),
    Picture("images/map_palette.png", "diagram", "map"),
    Picture("images/receipt.png", "document", "receipt"),
    Picture("images/scan_brochure.png", "document", "printed page"),
    Picture("images/scan_text.tif", "document", "printed page"),
    Picture("images/screenshot_workflow.png", None, "screenshot"),
    Picture("documents/multicolumn.pdf", "document", "printed page"),
    Picture("videos/bottles.mp4", None, "bottles"),
    Picture("videos/bunny_1s.webm", "animal", "rabbit"),
    Picture("videos/flower.webm", "plant", "flower"),
    Picture("videos/phone_rotated_bracelet.mp4", None, "bracelet"),
    Picture("videos/phone_rotated_city.mov", "landscape", "city"),
    Picture("videos/stream.mp4", "landscape", "stream"),
    Picture("videos/vfr_city.mp4", "landscape", "city"),
    Picture("skimage/data/astronaut.png", "person", "astronaut"),
    Picture("skimage/data/brick.png", None, "brick wall"),
    Picture("skimage/data/camera.png", "person", "photographer"),
    Picture("skimage/data/chessboard_RGB.png", None, "chessboard"),
    Picture("skimage/data/coins.png", None, "coins"),
    Picture("skimage/data/grass.png", "plant", "grass"),
    Picture("skimage/data/gravel.png", None, "gravel"),
    Picture("skimage/data/horse.png", "animal", "horse"),
    Picture("skimage/data/hubble_deep_field.jpg", None, "galaxies"),
    Picture("skimage/data/motorcycle_left.png", "vehicle", "motorcycle"),
    Picture("skimage/data/page.png", "document", "printed page"),
    Picture("skimage/data/retina.jpg", None, "retina"),
    Picture("skimage/data/text.png", "document", "handwriting"),
    Picture("sklearn/datasets/images/china.jpg", "landscape", "pagoda"),
    Picture("sklearn/datasets/images/flower.jpg", "plant", "flower"),
    Picture("matplotlib/mpl-data/sample_data/grace_hopper.jpg", "person", "naval officer"),
    Picture("matplotlib/mpl-data/sample_data/Minduka_Present_Blue_Pack.png", None, "gift box"),
]
QUESTIONS = {"category": "What category is this picture?", "subject": "What is in this picture?"}
LABELS = {
    task: sorted({getattr(each, task) for each in DEVELOPMENT + HELD_OUT} - {None}) for task in QUESTIONS
}
FORMS = ("choice", "guided_choice", "enum", "enum in an object")


class Outcome(NamedTuple):
    picture: str
    task: str
    listed: bool  # the prompt lists the labels
    form: str
    expected: str
    before: str
    after: str


def locate(path: str, media: Path) -> Path:
    package, _, rest = path.partition("/")
    if (media / package).is_dir():
        return media / path
    if (spec := find_spec(package)) is None or spec.origin is None:
        raise SystemExit(f"{path} is missing. Install scikit-image, scikit-learn and matplotlib.")
    return Path(spec.origin).parent / rest


def label(model: foveal.Model, prompt: str, medium: Any, task: str, form: str, *, whole: bool) -> str:
    """Token by token, `choice` is the same as `guided_choice`."""
    labels = LABELS[task]
    fields = {"properties": {task: {"enum": labels}}, "required": [task], "additionalProperties": False}
    options: dict[str, Any] = {
        "choice": {"choice": labels} if whole else {"schema": of_choices(labels)},
        "guided_choice": {"schema": of_choices(labels)},  # as the server passes it on
        "enum": {"schema": {"enum": labels}},
        "enum in an object": {"schema": {"type": "object", **fields}},
    }
    with nullcontext() if whole else mock.patch.object(generation, "_picker", return_value=None):
        answer = model.generate(prompt, [medium], temperature=0, **options[form])
    return str(answer.parsed[task] if isinstance(answer.parsed, dict) else answer.parsed or answer.text)


def outcomes_of(model: foveal.Model, picture: Picture, media: Path) -> Iterator[Outcome]:
    medium = model.encode(Question("real", locate(picture.path, media), "", ()).picture(), detail="low")
    for task, question in QUESTIONS.items():
        for listed in (False, True) if (expected := getattr(picture, task)) else ():
            prompt = question + f" Choose from: {', '.join(LABELS[task])}." * listed
            for form in FORMS:
                before, after = (label(model, prompt, medium, task, form, whole=x) for x in (False, True))
                yield Outcome(picture.path, task, listed, form, expected, before, after)


def row(name: str, outcomes: Sequence[Outcome]) -> str:
    rights = Counter((each.before == each.expected, each.after == each.expected) for each in outcomes)
    both, lost, gained = rights[True, True], rights[True, False], rights[False, True]
    cells = [name, len(outcomes), both + lost, both + gained, lost, gained, f"{sign_test(gained, lost):.2g}"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("media", type=Path, help="the folder of test media")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--development", action="store_true", help="use those pictures, and list the answers")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()

    pictures = DEVELOPMENT if given.development else HELD_OUT
    with foveal.load(given.model, threads=given.threads) as model:
        outcomes = [
            each
            for picture in tqdm(pictures, disable=None)
            for each in outcomes_of(model, picture, given.media)
        ]
    print("| Form | Questions | Right, token by token | Right, whole labels | Lost | Gained | p |")
    print("|" + "---|" * 7)
    for form in FORMS:
        own = [each for each in outcomes if each.form == form]
        for task, listed in dict.fromkeys((each.task, each.listed) for each in own):
            name = f"{form}: {task}, labels {'in' if listed else 'not in'} the prompt"
            print(row(name, [each for each in own if (each.task, each.listed) == (task, listed)]))
        print(row(f"{form}: all", own))
    for each in outcomes if given.development else ():
        print(*each, sep="\t")


if __name__ == "__main__":
    main()
