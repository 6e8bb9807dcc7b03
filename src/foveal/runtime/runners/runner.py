"""A step's tokens, and what every runner does with them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from foveal.manifest import DecoderShape
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.state.memory import Memory


@dataclass(frozen=True)
class Segment:
    """The tokens that one sequence gains in a step."""

    sequence: int
    tokens: int
    logits: int = 0  # after how many of its last tokens the logits are wanted
    rope_choice: int = 0
    two_way: Sequence[range] = ()  # runs among its tokens, each of which attends to all of itself

    @property
    def lookaheads(self) -> Array:
        """For each token, how many later ones it sees."""
        counts = np.zeros(self.tokens, np.int32)
        for run in self.two_way:
            counts[run.start : run.stop] = np.arange(len(run))[::-1]
        return counts

    @property
    def decodes(self) -> bool:
        return self.logits == self.tokens


@dataclass(frozen=True)
class StepBatch:
    """The tokens of all segments lie end to end, with no padding."""

    segments: Sequence[Segment]
    inputs: Mapping[str, Array]  # each [tokens, ...]
    positions: Array  # [axes, tokens], on the host
    keeps_states: bool = False  # a retriever also gives each layer's hidden states

    @property
    def sequences(self) -> list[int]:
        return [each.sequence for each in self.segments]

    @property
    def counts(self) -> list[int]:
        return [each.tokens for each in self.segments]

    @property
    def wanted(self) -> list[int]:
        """The tokens after which logits are wanted."""
        ends = zip(accumulate(self.counts), self.segments, strict=True)
        return [token for end, each in ends for token in range(end - each.logits, end)]

    def split(self, *, pads: bool) -> Iterator["StepBatch"]:
        """For graphs whose rows have one length: decodes run together, and each prompt runs alone.

        Decodes of different lengths run together only if the graph `pads`.
        """
        groups: list[list[Segment]] = []
        for each in self.segments:
            last = groups[-1][-1] if groups else None
            if last and last.decodes and each.decodes and (pads or last.tokens == each.tokens):
                groups[-1].append(each)
            else:
                groups.append([each])
        start = 0
        for group in groups:
            part = slice(start, start := start + sum(each.tokens for each in group))
            inputs = {name: values[part] for name, values in self.inputs.items()}
            yield StepBatch(group, inputs, self.positions[:, part], self.keeps_states)


class Runner(ABC):
    """One graph of the decoder, with the state of its layers."""

    memory: Memory
    kernels: str | None  # the build of Foveal's kernels that it runs on, if any

    def __init__(self, backend: Backend, shape: DecoderShape, layers: range) -> None:
        self.backend, self.layers = backend, layers
        is_last = layers.stop == shape.layers
        self._gives_logits = is_last and not shape.vector_width
        self._output, self._width = "hidden_states", shape.width
        if is_last:
            self._output = "logits" if self._gives_logits else "vectors"
            self._width = shape.vector_width or shape.vocabulary
        self._states_width = (len(layers) + is_last) * shape.width if shape.vector_width else 0
        # Each session has its own threads, and those of one stage must not spin while another runs.
        self._busy = (backend.replays or len(shape.stages) == 1) and not shape.vector_width

    @abstractmethod
    def run(self, batch: StepBatch) -> list[Array]:
        """Appends the batch's tokens to their sequences.

        The first result is the wanted logits, on the host, if this is the last stage of a model that
        generates. Otherwise it is a row for each token, on this device. With `keeps_states`, the second is
        the hidden states of this stage's layers, side by side, on the host.
        """


def joined(results: Sequence[Sequence[Array]]) -> list[Array]:
    """The results of a batch, from those of its parts."""
    return [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*results, strict=True)]
