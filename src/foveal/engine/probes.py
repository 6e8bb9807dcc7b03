"""Runs paths of tokens after an answer, for their logits alone. The answer's own state is left as it was."""

from collections.abc import Sequence

import numpy as np

from foveal.engine.finite import check_finite
from foveal.engine.job import Job
from foveal.engine.prompt_job import PromptJob
from foveal.engine.scoring import Path
from foveal.engine.sequences import Sequences
from foveal.runtime.devices.backend import Array
from foveal.runtime.graphs import Graphs
from foveal.runtime.runners.runner import Segment

_MOST_TOKENS = 64  # of one step's paths together, unless one alone is longer; each has a row of logits


def probe(job: Job, graphs: Graphs, sequences: Sequences[PromptJob]) -> None:
    """Does one step of the job's scoring.

    Where sequences share pages and a run, several paths go at once, each on a copy of the state. Elsewhere a
    copy is costly, so one path runs on the state itself, if that can be cut back.
    """
    assert job.scoring is not None
    paths = job.scoring.paths
    fitting = int(np.searchsorted(np.cumsum([len(each) for each in paths]), _MOST_TOKENS, side="right"))
    paths = paths[: max(1, fitting) if graphs.packs else 1]
    # A graph with fixed shapes gives only its last token's logits.
    stride = 1 if graphs.manifest.buckets else min(graphs.chunk, _MOST_TOKENS)
    can_cut = not graphs.state.is_recurrent and not (graphs.state.has_window and len(paths[0]) > stride)
    with sequences.branches(job, [len(each) for each in paths], in_place=can_cut) as branches:
        rows = _run(job, dict(zip(branches, paths, strict=False)), graphs, stride)
    for path, logits in zip(paths, rows, strict=False):
        job.scoring.add(path, logits)


def _run(job: Job, paths: dict[int, Path], graphs: Graphs, stride: int) -> Sequence[list[Array]]:
    rows: dict[int, list[Array]] = {sequence: [] for sequence in paths}
    for start in range(0, max(map(len, paths.values())), stride):
        parts = {each: path[start : start + stride] for each, path in paths.items() if len(path) > start}
        segments = [Segment(at, len(part), len(part), job.prompt.rope_choice) for at, part in parts.items()]
        first = job.computed + start
        positions = [job.positions(range(first, first + len(part))) for part in parts.values()]
        embeddings = graphs.embed([token for part in parts.values() for token in part])
        logits = iter(check_finite(graphs.run(segments, embeddings, np.hstack(positions))[0], "decoder"))
        for sequence, part in parts.items():
            rows[sequence] += [next(logits) for _ in part]
    return list(rows.values())
