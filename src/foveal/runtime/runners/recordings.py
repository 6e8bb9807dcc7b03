"""Decode steps as CUDA graphs. Each is recorded once, and then launched as a whole on the same arrays."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from foveal.manifest import cache_input
from foveal.progress import log
from foveal.runtime.devices.backend import Array, Backend, on_host
from foveal.runtime.devices.trial import FAR
from foveal.runtime.state.contiguous import ContiguousMemory

# The largest difference from a plain step, over a row's length. It is twenty times f16's relative step, as
# the two may sum attention in another order. Rounding can also send a token to another expert, so a mixture
# is allowed `FAR`.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Step:
    """One token for each of `rows`. The batch starts at row 0, and its other rows are idle."""

    rows: list[int]
    batch: range
    feed: Mapping[str, Array]
    output: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    run_plainly: Callable[[], Array]


@dataclass(frozen=True)
class _Recording:
    number: int
    binding: Any
    inputs: dict[str, Any]
    output: Array


class Recordings:
    """A recording is used only after one replay of it has agreed with a plain step."""

    def __init__(
        self, backend: Backend, session: Any, memory: ContiguousMemory, *, has_experts: bool
    ) -> None:
        self.usable = True  # until a recording fails that check
        self._backend, self._session, self._memory = backend, session, memory
        self._tolerance = FAR if has_experts else _TOLERANCE
        self._moves = memory.moves
        self._numbers = count()  # none is used twice, as the CUDA provider ignores a release
        self._by_size: dict[int, _Recording] = {}

    def rows_for(self, sequences: int) -> range:
        """Up to a power of two, so that a few recordings serve every step.

        A recurrent state would change in an idle row too, so a graph that has one gets no idle rows.
        """
        rows = sequences if self._memory.recurrent_bytes else 1 << (sequences - 1).bit_length()
        return range(min(rows, self._memory.rows))

    def run(self, step: Step) -> Array:
        """The result holds until the next run."""
        if self._moves != self._memory.moves:
            self._drop(*self._by_size)
            self._moves = self._memory.moves
        try:
            if recording := self._by_size.get(len(step.batch)):
                return self._launch(recording, step.feed)
            return self._record_and_check(step)
        except BaseException:
            # ONNX Runtime keeps what it captured of a failed run. A replay of that leaves old logits.
            self._drop(len(step.batch))
            raise

    def _record_and_check(self, step: Step) -> Array:
        """Returns the plain step's result. That runs last, so the KV memory holds its keys and values too."""
        fault, states = None, self._memory.recurrent_states(step.batch)
        saved = [each.copy() for each in states]

        def restore() -> None:  # each run advances a recurrent state
            for state, before in zip(states, saved, strict=True):
                state[...] = before

        try:
            recording = self._by_size[len(step.batch)] = self._bound(step)
            self._launch(recording, self._idle(step.feed))  # ONNX Runtime records within this one call
            restore()
            replayed = self._effects(step, self._launch(recording, step.feed))
        except Exception as error:  # if the step itself is at fault, the plain one raises too
            fault = f"Recording a decode step as a CUDA graph failed ({error})"
        restore()
        result = step.run_plainly()
        if fault is None:
            plain = self._effects(step, result)
            if not all(np.isfinite(each).all() for each in plain):  # nothing can be compared with an overflow
                self._drop(len(step.batch))
                return result
            difference = max(map(_difference, replayed, plain))
            if difference <= self._tolerance:
                return result
            fault = (
                "A decode step that was replayed from a CUDA graph differs from a plain one by "
                f"{difference:.1%}, and rounding explains at most {self._tolerance:.0%}"
            )
        log.warning(
            "%s. Foveal goes on without CUDA graphs, which is slower but does not affect the answers. "
            "Set FOVEAL_CUDA_GRAPHS=off to skip this check.",
            fault,
        )
        self.usable = False
        self._drop(*self._by_size)
        return result

    def _idle(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Inputs to record with. They differ from the step's, so that a replay that keeps any is found out.

        No row has a new token. The lengths are one ahead, so even such a replay overwrites no earlier token.
        """
        idle = {name: np.zeros(values.shape, values.dtype) for name, values in feed.items()}
        for name, capacity in self._capacities("last_indices", feed).items():
            idle[name] = (feed[name] + feed["new_lengths"]).clip(max=capacity - 1)
        return idle

    def _capacities(self, name: str, feed: Mapping[str, Array]) -> dict[str, int]:
        """The input `name` of each kind of KV cache that the graph has, and the capacity of that cache."""
        names = {cache_input(name, windowed=windowed): windowed for windowed in (False, True)}
        return {each: self._memory.capacity_of(windowed=names[each]) for each in names.keys() & feed.keys()}

    def _effects(self, step: Step, output: Array) -> list[Array]:
        """Copies of what a step gave and of what it stored, with a row for each sequence."""
        rows = on_host(output).reshape(len(step.batch), -1)[step.rows]
        return [each.astype(np.float64) for each in (rows, *self._memory.written(step.rows))]

    def _launch(self, recording: _Recording, feed: Mapping[str, Array]) -> Array:
        for name, array in recording.inputs.items():
            if isinstance(feed[name], np.ndarray):
                array.set(feed[name])
            else:
                array[...] = feed[name]
        self._backend.run(self._session, recording.binding, recording.number)
        return recording.output

    def _drop(self, *sizes: int) -> None:
        for size in sizes:
            if recording := self._by_size.pop(size, None):
                with suppress(Exception):  # it is never run again, and this must not hide the first error
                    self._session.release_captured_graph(recording.number)

    def _bound(self, step: Step) -> _Recording:
        backend, binding = self._backend, self._session.io_binding()
        # The host reads these while it records, and they are only upper bounds.
        bounds = self._capacities("longest", step.feed)
        feed = {name: values for name, values in step.feed.items() if name not in bounds}
        inputs = {name: backend.empty(values.shape, values.dtype) for name, values in feed.items()}
        backend.bind_inputs(binding, inputs)
        backend.bind_inputs(binding, {name: np.array(bound, np.int32) for name, bound in bounds.items()})
        output = backend.empty(step.shape, step.dtype)
        binding.bind_output(step.output, *backend.where(output))
        self._memory.bind(binding, step.batch)
        return _Recording(next(self._numbers), binding, inputs, output)


def _difference(replayed: Array, plain: Array) -> float:
    """The largest over the rows, relative to the row's length. It is infinite if the replay holds NaN."""
    errors = np.linalg.norm(replayed - plain, axis=-1) / np.linalg.norm(plain, axis=-1).clip(1e-30)
    return float(np.where(np.isnan(errors), np.inf, errors).max())
