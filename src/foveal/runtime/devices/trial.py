"""Runs a graph that an accelerator has just compiled beside the CPU provider, on random input.

Both QNN and OpenVINO have been seen to get an operator wrong for some shapes alone, and to say nothing.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foveal.runtime.devices.backend import Array
from foveal.runtime.devices.sessions import open_on_host

_TYPES = {"float": np.float32, "float16": np.float16, "int32": np.int32, "int64": np.int64}
FAR = 0.1  # rounding has given up to 0.03


def difference(graph: Path, threads: int, call: Callable[[Mapping[str, Array]], list[Array]]) -> float:
    """Over a row's length. It is the median, as rounding can send a token to another expert."""
    session, random = open_on_host(graph, threads), np.random.default_rng(0)
    feed = {each.name: _random(each, random) for each in session.get_inputs()}
    layers = sum(name.endswith(".key") for name in feed)
    # Rounding grows with a decoder's depth. The second layer's keys and values show all that the first did.
    ours, exact = (
        np.split(outputs[0], layers)[1] if layers > 1 else outputs[-1]
        for outputs in (call(feed), session.run(None, feed))
    )
    errors = np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(exact, axis=-1).clip(1e-30)
    return float(np.median(errors))


def _random(wanted: Any, random: "np.random.Generator") -> Array:
    dtype = np.dtype(_TYPES[wanted.type.removeprefix("tensor(").removesuffix(")")])
    if dtype.kind == "i":  # every table has a row 1, but a batch of one has no second token to pick
        return np.asarray(random.integers(1 if wanted.name == "wanted" else 2, size=wanted.shape), dtype)
    values = 2 * random.random(min(np.prod(wanted.shape), 100_003), np.float32) - 1
    return np.asarray(np.resize(values.astype(dtype), wanted.shape))
