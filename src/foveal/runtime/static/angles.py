"""Rotary angles, by the same steps in f32 as a dynamic graph takes."""

import math

import numpy as np

from foveal.architecture import Rope
from foveal.runtime.devices.backend import Array


def angles(rope: Rope, positions: Array, choices: Array | None = None) -> dict[str, Array]:
    """positions: [axes, batch, tokens]. `choices` [batch, 1] picks each row's set of frequencies."""
    by_token = positions.astype(np.float32).transpose(1, 2, 0)
    table = np.array([rope.frequencies, *rope.longer.values()], np.float32)
    turns = np.ascontiguousarray(by_token[..., rope.axes] * table[0 if choices is None else choices])
    cos, sin = (kind(turns) * np.float32(rope.magnitude) for kind in (np.cos, np.sin))
    feed = {"cos": np.concatenate([cos, cos], axis=2), "sin": np.concatenate([-sin, sin], axis=2)}
    if rope.scales_queries:
        scales = _query_scales(rope, by_token)
        feed |= {f"query_{name}": each * scales for name, each in feed.items()}
    return {name: each[:, :, None] for name, each in feed.items()}


def _query_scales(rope: Rope, positions: Array) -> Array:
    if rope.growth:
        return np.asarray(np.log(positions // rope.growth.period + 1) * np.float32(rope.growth.rate) + 1)
    assert rope.logn is not None
    return np.asarray(np.maximum(np.log(positions + 1) / np.float32(math.log(rope.logn)), 1))
