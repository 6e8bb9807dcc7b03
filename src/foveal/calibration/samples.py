"""Has a model answer a few instructions and describe drawn pictures, and keeps what its decoder was fed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.calibration import pictures
from foveal.checkpoint.weight import Floats
from foveal.families.family import CHAT_PAGE_FORM
from foveal.families.registry import page_form_of
from foveal.frontend.frontend import Frontend
from foveal.frontend.generation import Generation
from foveal.frontend.settings import RequestSettings
from foveal.progress import bar
from foveal.prompt.inputs import Positions

SEED = 0
TOKENS = 20_000  # of text, in all the samples together
BATCH = 16  # samples are written together
_VISUAL_COST = 0.2  # of a visual token, so that large pictures cannot take up any amount of memory
_ANSWER_TOKENS = 192
_TEXT_SHARE = 0.125  # of the tokens have no picture before them, if the model sees

_REQUESTS = (
    "Tell me about {}.",
    "Describe in detail a photograph that shows {}.",
    "Write a short story about {}.",
    "List five facts about {}, with numbers.",
)
_SUBJECTS = (
    "a wild animal",
    "the history of a city",
    "a meal on a table",
    "a computer program",
    "a company's yearly report",
    "the night sky",
    "a journey by train",
    "a problem in arithmetic",
    "a famous painting",
    "people at work",
    "a garden in spring",
    "a mountain landscape",
    "a pet at home",
    "a busy street",
    "a map of a country",
    "a sports match",
    "a beach",
    "an old building",
    "a machine",
)
_DESCRIPTIONS = (
    "Describe this picture.",
    "What does the image show? Give every detail.",
    "Write a long caption for this image, and explain it.",
)
_QUESTIONS = (
    "What is in the middle?",
    "Which colours can you see, and where?",
    "How many things are there? Name them.",
    "Read the text aloud.",
    "What is the title?",
    "Where might this be, and why?",
    "Which number is the largest?",
)

_HINTED = "This is a photograph of {}. Describe it in detail."
_KINDS = ("scene", "page", "scene", "chart", "scene", "page", "scene")
_PAGE_READER_KINDS = ("scene", "page", "page", "page", "chart", "page", "page", "page", "page")

_Question = tuple[str, list[Image.Image]]


@dataclass(frozen=True)
class Sample:
    """A prompt and its answer, as they enter the decoder."""

    embeddings: Floats  # [tokens, width], with any additions to the first layers after each row
    positions: Positions
    is_visual: NDArray[np.bool_]  # [tokens]

    @property
    def cost(self) -> float:
        return float(np.where(self.is_visual, _VISUAL_COST, 1).sum())


def write_samples(frontend: Frontend, *, with_pictures: bool) -> list[Sample]:
    """The same model gives the same samples."""
    random, sees = Random(SEED), with_pictures and frontend.prompts.seen_inputs is not None
    samples: list[Sample] = []
    text: list[str] = []
    with bar("Writing samples", TOKENS) as progress:

        def ask(questions: Iterator[_Question], until: float) -> None:
            while (done := sum(each.cost for each in samples)) < until:
                progress.update(done - progress.n)
                for job in _answered(frontend, islice(questions, BATCH), random):
                    samples.append(_sample(frontend, job))
                    text.append("".join(job.pieces))

        instructions = zip(cycle(_REQUESTS), cycle(_SUBJECTS))
        ask(((form.format(each), []) for form, each in instructions), TOKENS * (_TEXT_SHARE if sees else 1))
        if sees:
            prose = " ".join([*text, *_SUBJECTS, *_DESCRIPTIONS, *_QUESTIONS])
            ask(_about_pictures(frontend, random, re.findall(r"\b[A-Za-z]{1,14}\b[,.]?", prose)), TOKENS)
    return samples


def _about_pictures(frontend: Frontend, random: Random, words: Sequence[str]) -> Iterator[_Question]:
    """A model that was trained to read pages gets mostly those. Any other gets mostly scenes."""
    form = page_form_of(frontend.manifest, frontend.prompts.tokenizer)
    reads_pages = form is not CHAT_PAGE_FORM
    subjects = cycle(_SUBJECTS)
    for kind in cycle(_PAGE_READER_KINDS if reads_pages else _KINDS):
        if kind == "scene":
            picture = pictures.scene(random)
        else:
            picture = (pictures.page if kind == "page" else pictures.chart)(random, words)
        prompts = (
            [form.prompt] if reads_pages else [*random.sample(_DESCRIPTIONS, 2), random.choice(_QUESTIONS)]
        )
        if kind == "scene" and not reads_pages:  # else the answers would tell of nothing but coloured shapes
            prompts += map(_HINTED.format, islice(subjects, 3))
        yield from ((prompt, [picture]) for prompt in prompts)


def _answered(frontend: Frontend, questions: Iterator[_Question], random: Random) -> list[Generation]:
    jobs = []
    for prompt, media in questions:
        options = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "seed": random.getrandbits(31)}
        settings = RequestSettings.from_options(options | {"detail": "low", "max_tokens": _ANSWER_TOKENS})
        jobs += frontend.jobs_for(prompt, media, settings)
    for job in jobs:
        job.wants_throughput = True
        frontend.engine.submit(job)
    frontend.engine.run_until(lambda: all(job.outcome for job in jobs))
    for job in jobs:
        if isinstance(job.outcome, Exception):
            raise job.outcome
    return jobs


def _sample(frontend: Frontend, job: Generation) -> Sample:
    tokens = range(job.prompt_length + len(job.token_ids) - 1)  # the last token is never fed back
    visual = [(span.rows, frontend.engine.encode(span.layout)) for span in job.prompt.spans]
    is_visual = np.zeros(len(tokens), np.bool_)
    for rows, _ in visual:
        is_visual[rows] = True
    return Sample(frontend.engine.graphs.embed(job.ids(tokens), visual), job.positions(tokens), is_visual)
