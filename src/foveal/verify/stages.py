"""The stages, how each is measured, and how far it may be from the reference."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from foveal.engine.finite import NotFiniteError
from foveal.options import Precision
from foveal.verify.trace import Array, FovealTrace, Trace

MEASURES = {
    "files": "files changed since the export",
    "prompt ids": "tokens that differ",
    "pixels": "mean relative error",
    "vision features": "mean relative error",
    "logits": "mean relative error",
    "greedy text": "share of steps with another top token",
    "vectors": "mean relative error",
}
_PIXELS = 0.01  # two resizers differ by a level here and there; a wrong filter or frame is far more
_THRESHOLDS: dict[Precision, tuple[float, ...]] = {  # vision features, logits, greedy text, vectors
    "f32": (1e-3, 1e-3, 0.0, 1e-3),
    "f16": (0.01, 0.02, 0.1, 0.02),
    "int8": (0.15, 0.2, 0.4, 0.2),
    "int4": (0.15, 0.7, 0.9, 0.7),
}


@dataclass(frozen=True)
class Stage:
    name: str
    measure: str
    value: float  # the value in the worst case
    threshold: float
    case: str | None

    @property
    def passed(self) -> bool:
        return self.value <= self.threshold


def stage(name: str, precision: Precision, values: Mapping[Any, float]) -> Stage:
    limits = dict(zip(MEASURES, (0, 0, _PIXELS, *_THRESHOLDS[precision]), strict=True))
    worst = max(values, key=values.__getitem__)
    return Stage(name, MEASURES[name], values[worst], limits[name], worst)


def compare(pairs: dict[str, tuple[FovealTrace, Trace]], precision: Precision) -> Iterator[Stage]:
    """Each stage is computed only when it is requested, and assumes that those before it passed."""
    yield stage("prompt ids", precision, {name: _differing(a.ids, b.ids) for name, (a, b) in pairs.items()})
    seeing = {name: pair for name, pair in pairs.items() if len(pair[0].rows)}
    if seeing:
        yield stage(
            "pixels", precision, {name: _pixel_error(a.pixels, b.pixels) for name, (a, b) in seeing.items()}
        )
    theirs = {name: b.outputs(a.pixels, a.rows) for name, (a, b) in pairs.items()}
    if seeing:
        features = {name: _or_failed(a.features) for name, (a, _) in seeing.items()}
        yield stage(
            "vision features",
            precision,
            {name: _row_error(x, theirs[name].features) for name, x in features.items()},
        )

    # Both sides are fed the reference's tokens, so one early flip does not hide the steps after it.
    logits = {name: _or_failed(partial(a.logits, theirs[name].tokens)) for name, (a, _) in pairs.items()}
    if any(a.retrieves for a, _ in pairs.values()):
        yield stage(
            "vectors", precision, {name: _row_error(x, theirs[name].logits) for name, x in logits.items()}
        )
        return
    yield stage(
        "logits",
        precision,
        {name: _row_error(_centred(x), _centred(theirs[name].logits)) for name, x in logits.items()},
    )
    flips = np.concatenate([x.argmax(axis=1) != theirs[name].tokens for name, x in logits.items()])
    yield stage("greedy text", precision, {None: float(flips.mean())})


def _or_failed(compute: Callable[[], Array]) -> Array:
    """An overflow is reported as a difference here, although it is an error in any other request."""
    try:
        return compute()
    except NotFiniteError:
        return np.full((1, 1), np.nan)


def _differing(ours: Sequence[int], theirs: Sequence[int]) -> float:
    return sum(a != b for a, b in zip_longest(ours, theirs))


def _pixel_error(ours: Array, theirs: Array) -> float:
    return (
        float(np.abs(ours - theirs).mean() / np.abs(theirs).mean())
        if ours.shape == theirs.shape
        else math.inf
    )


def _centred(logits: Array) -> Array:
    """A shift of all the logits changes no answer."""
    return np.asarray(logits - logits.mean(axis=1, keepdims=True, dtype=np.float64))


def _row_error(ours: Array, theirs: Array) -> float:
    """The length of each row's error over the length of the reference's row, averaged."""
    if ours.shape != theirs.shape:
        return math.inf
    errors = np.linalg.norm(ours.astype(np.float64) - theirs, axis=1)
    return float(np.mean(errors / np.linalg.norm(theirs, axis=1).clip(1e-30)))
