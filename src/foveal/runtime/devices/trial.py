"""Runs a graph that an accelerator has just compiled beside the CPU provider, on random input."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foveal.errors import ModelError
from foveal.runtime.devices.backend import Array
from foveal.runtime.devices.sessions import open_on_host

_TYPES = {"float": np.float32, "float16": np.float16, "int32": np.int32, "int64": np.int64}
_FAR = (
    0.3  # of a row's length. Rounding stays under half of this, and a miscompiled operator is past twice it.
)


def try_out(
    graph: Path, device: str, threads: int, call: Callable[[Mapping[str, Array]], list[Array]]
) -> None:
    """QNN's compiler has been seen to get an operator wrong for some shapes alone, and to say nothing."""
    session, random = open_on_host(graph, threads), np.random.default_rng(0)
    feed = {each.name: _random(each, random) for each in session.get_inputs()}
    ours, exact = call(feed)[0], session.run(None, feed)[0]
    # The median, as rounding can send a token to another expert.
    errors = np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(exact, axis=-1).clip(1e-30)
    if not (error := np.median(errors)) < _FAR:
        raise ModelError(
            f"On {device}, {graph.name} differs from the CPU by {error:.0%} on a trial input, so its answers "
            "would be wrong. Export it with other buckets or another precision, or choose another device."
        )


def _random(wanted: Any, random: np.random.Generator) -> Array:
    dtype = np.dtype(_TYPES[wanted.type.removeprefix("tensor(").removesuffix(")")])
    if dtype.kind == "i":  # every table has a row 1, but a batch of one has no second token to pick
        return random.integers(1 if wanted.name == "wanted" else 2, size=wanted.shape).astype(dtype)
    values = random.random(min(np.prod(wanted.shape), 1 << 16), np.float32) - 0.5
    return np.resize(values.astype(dtype), wanted.shape)
