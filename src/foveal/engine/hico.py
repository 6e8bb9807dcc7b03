"""HiCo, a prefill strategy that drops visual tokens between the decoder's stages.

A drop needs the hidden states of the whole prompt. So the prompt passes one stage at a time, in chunks. The
answer is then decoded as any other, and the rest of the engine knows only that the prefill takes more steps.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.engine.finite import check_finite
from foveal.engine.prompt_job import PromptJob
from foveal.errors import RequestError
from foveal.manifest import ranking_file
from foveal.prompt.inputs import Prompt
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.graphs import Graphs
from foveal.runtime.runners.runner import Segment, StepBatch


class Hico:
    """The prefills in progress. It takes no prompt unless the folder declares drops."""

    def __init__(self, graphs: Graphs) -> None:
        self._graphs, shape = graphs, graphs.shape
        cuts = [0, *(drop.layer for drop in shape.drops), shape.layers]
        self._between_drops = [range(*ends) for ends in pairwise(cuts)]
        self._rankings: dict[int, tuple[Backend, Any]] = {}
        self._prefills: dict[PromptJob, tuple[Array, Iterator[Array | None]]] = {}
        for drop in shape.drops:
            if drop.by_attention:
                backend = next(each.backend for each in graphs.stages if drop.layer in each.layers)
                self._rankings[drop.layer] = backend, backend.open(graphs.folder / ranking_file(drop))
                backend.free_with(self)

    def check(self, prompt: Prompt) -> None:
        if self._graphs.shape.drops and len(prompt.spans) > 1:
            raise RequestError(
                f"HiCo compresses one image or video, and this prompt has {len(prompt.spans)}. "
                "Send one, or load the model with --no-hico."
            )

    def prepare(self, job: PromptJob) -> None:
        """Call this before a job's prompt is read, or read again."""
        self.forget(job)
        if self._graphs.shape.drops and job.prompt.spans and job.keys:
            # What the later stages keep depends on the prompt's last token, so no prefix is shared.
            job.needs_more_prefill, job.shares_prefix, job.read_share = True, False, 0.0

    def forget(self, job: PromptJob) -> None:
        self._prefills.pop(job, None)

    def step(self, job: PromptJob, tokens: range) -> Array | None:
        """Runs one chunk: those tokens through the first stage, or with none, a chunk of a later stage.

        The last step returns the logits after the prompt.
        """
        if job not in self._prefills:
            hidden = np.empty((job.prompt_length, self._graphs.shape.width), np.float32)
            self._prefills[job] = hidden, self._later_stages(job, hidden)
        hidden, later_stages = self._prefills[job]
        if tokens:
            embeddings = self._graphs.embed(job.ids(tokens), job.take_features(tokens))
            hidden[tokens] = self._run(job, 0, np.array(tokens), len(hidden), embeddings)
            return None
        if (logits := next(later_stages)) is not None:
            job.needs_more_prefill = False
            self.forget(job)
        return logits

    def _later_stages(self, job: PromptJob, hidden: Array) -> Iterator[Array | None]:
        (span,) = job.prompt.spans
        drops, start, visual = self._graphs.shape.drops, span.rows[0], len(span.rows)
        for index, drop in enumerate(drops, 1):
            count = int(len(span.rows) * drop.share)
            if drop.by_attention:
                attention = check_finite(self._attention(drop.layer, hidden), "decoder")
                kept = np.sort(np.argsort(-attention[start : start + visual], kind="stable")[:count])
            else:
                kept = evenly(visual, count)
            hidden = hidden[np.r_[:start, start + kept, start + visual : len(hidden)]]
            visual, total = count, len(hidden)
            for rows in np.array_split(np.arange(total), math.ceil(total / self._graphs.chunk)):
                result = self._run(job, index, rows, total, hidden[rows])
                if index < len(drops):
                    hidden[rows] = result
                yield result if index == len(drops) and len(result) else None

    def _run(self, job: PromptJob, index: int, rows: NDArray[np.int64], total: int, x: Array) -> Array:
        """Through the layers between two drops, on however many devices they lie."""
        assert job.sequence is not None and job.read_share is not None
        layers = self._between_drops[index]
        job.read_share += len(rows) / total * len(layers) / self._graphs.shape.layers
        segment = Segment(job.sequence, len(rows), logits=int(rows[-1] == total - 1))
        for stage in self._graphs.stages:
            if stage.layers.start in layers:
                (x,) = stage.run(StepBatch([segment], {"inputs_embeds": x}, rows[None]))
        return on_host(x)

    def _attention(self, layer: int, hidden: Array) -> Array:
        """The attention that the last row of `hidden` [tokens, width] pays to each row, in that layer."""
        backend, session = self._rankings[layer]
        feed = {
            "hidden_states": backend.put(hidden[None]),
            "position_ids": np.arange(len(hidden))[None, None],
        }
        return on_host(backend.call(session, feed)[0])


def evenly(total: int, count: int) -> NDArray[np.int64]:
    """`count` indices below `total`. Each half steps from its own end, to round as torch.linspace does."""
    index, step = np.arange(count), (total - 1) / max(count - 1, 1)
    places = np.where(index < max(count // 2, 1), step * index, total - 1 - step * (count - 1 - index))
    return places.astype(np.int64)
