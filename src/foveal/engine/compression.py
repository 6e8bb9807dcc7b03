"""Prefill that drops visual tokens between the decoder's stages (HiCo).

A drop needs the whole prompt's stream. So the prompt passes one stage at a time, and not one chunk at a time.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from foveal.engine.job import Job
from foveal.engine.sampling import Logits
from foveal.engine.vision import check_finite
from foveal.runtime.devices.backend import Array, on_host
from foveal.runtime.graphs import Graphs


class CompressedPrefill:
    def __init__(self, graphs: Graphs, job: Job) -> None:
        self._graphs, self._job, shape = graphs, job, graphs.shape
        self._stream = np.empty((len(job.prompt.token_ids), shape.width), np.float32)
        self._runs = [
            range(*ends) for ends in pairwise([0, *(drop.layer for drop in shape.drops), shape.layers])
        ]

    def first_stage(self, chunk: range, embeddings: Array) -> None:
        self._stream[chunk] = self._run(0, np.array(chunk), embeddings)[0]

    def later_stages(self) -> Iterator[Logits | None]:
        """Each `next` runs one chunk. The last gives the prompt's logits, and those before it None."""
        (span,) = self._job.prompt.spans
        drops, start, visual = self._graphs.shape.drops, span.rows[0], len(span.rows)
        for stage, drop in enumerate(drops, 1):
            count = int(len(span.rows) * drop.share)
            if drop.by_attention:
                attention = check_finite(self._graphs.rank(drop, self._stream), "decoder")
                kept = np.sort(np.argsort(-attention[start : start + visual], kind="stable")[:count])
            else:
                kept = evenly(visual, count)
            self._stream = self._stream[np.r_[:start, start + kept, start + visual : len(self._stream)]]
            visual, total = count, len(self._stream)
            for rows in np.array_split(np.arange(total), math.ceil(total / self._graphs.chunk)):
                result = self._run(stage, rows, self._stream[rows])
                if stage < len(drops):
                    self._stream[rows] = result[0]
                yield result[0] if stage == len(drops) and len(result) else None

    def _run(self, index: int, rows: NDArray[np.int64], x: Array) -> Array:
        """Through the layers between two drops, on however many devices they lie."""
        layers, last, x = self._runs[index], rows[-1] == len(self._stream) - 1, x[None]
        self._job.depth += len(rows) / len(self._stream) * len(layers) / self._graphs.shape.layers
        for stage in self._graphs.stages:
            if stage.layers.start in layers:
                x = stage.extend([self._job.slot], {"inputs_embeds": x}, rows[None, None], logits=last)
        return on_host(x)


def evenly(total: int, count: int) -> NDArray[np.int64]:
    """`count` indices below `total`. Each half steps from its own end, to round as torch.linspace does."""
    index, step = np.arange(count), (total - 1) / max(count - 1, 1)
    places = np.where(index < max(count // 2, 1), step * index, total - 1 - step * (count - 1 - index))
    return places.astype(np.int64)
