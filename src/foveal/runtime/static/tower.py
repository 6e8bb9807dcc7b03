"""The vision graphs, one for each bucket."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from foveal.buckets import GraphSettings
from foveal.manifest import Manifest
from foveal.runtime.devices.backend import Array, Backend
from foveal.runtime.static.angles import angles


class StaticTower:
    tiles_at_once = 1

    def __init__(self, folder: Path, manifest: Manifest, backend: Backend) -> None:
        self._backend = backend
        self._buckets = {
            settings.rows: (settings, backend.open(folder / name))
            for name, settings in manifest.graphs.items()
            if settings.rows
        }

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        count = len(feed["pixel_values"])
        size = min(each for each in self._buckets if each >= count)
        settings, session = self._buckets[size]
        tokens = len(feed["token_patches"]) if "token_patches" in feed else count * settings.tokens // size
        if settings.padded:
            feed = _padded(feed, settings, size, self._backend.mask_value)
        return self._backend.call(session, feed)[0][:tokens]


def _padded(
    feed: Mapping[str, Array], settings: GraphSettings, size: int, mask_value: float
) -> dict[str, Array]:
    pixels = feed["pixel_values"]
    spare = size - len(pixels)
    positions = np.pad(feed["patch_positions"], ((0, 0), (0, 0), (0, spare)))
    padded = {
        "pixel_values": np.pad(pixels, ((0, spare), (0, 0))),
        "patch_mask": _mask(np.arange(size) < len(pixels), mask_value)[None, None, None],
    }
    if (joined := feed.get("token_patches")) is not None:  # [tokens, the patches of each]
        padded["token_patches"] = np.pad(joined, ((0, settings.tokens - len(joined)), (0, 0)))
    if settings.rope:
        padded |= angles(settings.rope, positions)
    if settings.window:
        padded |= _windows(feed["window_places"][0] // settings.window, settings.window, size, mask_value)
    if settings.table_side:
        padded |= _table(positions[:, 0], settings.table_side)
    return padded


def _windows(window_of: Array, run: int, size: int, mask_value: float) -> dict[str, Array]:
    """The patches in their windows' order, cut into runs. The padding is a window of its own, at the end."""
    total = math.ceil(size / run) * run
    order = np.r_[np.argsort(window_of, kind="stable"), len(window_of) : total]
    windows = np.r_[window_of, np.full(total - len(window_of), window_of.max() + 1)][order]
    near = np.arange(0, total, run)[:, None] + np.arange(-run, 2 * run)  # a run and its two neighbours
    within = near.clip(0, total - 1)
    together = (windows.reshape(-1, run, 1) == windows[within][:, None]) & (near == within)[:, None]
    rows = order.clip(max=size - 1).astype(np.int32)
    return {
        "window_queries": rows.reshape(-1, run),
        "window_keys": rows[within],
        "window_mask": _mask(together, mask_value)[:, None],
        "window_places": np.argsort(order)[None, :size].astype(np.int32),
    }


def _table(positions: Array, side: int) -> dict[str, Array]:
    """Bilinear, from corner to corner. positions: [2, patches]"""
    exact = positions * (side - 1) / np.maximum(positions.max(axis=1, keepdims=True), 1)
    low = exact.astype(np.int32)
    rows, columns = np.stack([low, np.minimum(low + 1, side - 1)], axis=-1)
    down, across = np.stack([1 - (exact - low), exact - low], axis=-1)
    return {
        "table_rows": (rows[:, :, None] * side + columns[:, None]).reshape(-1, 4),
        "table_shares": (down[:, :, None] * across[:, None]).reshape(-1, 1, 4).astype(np.float32),
    }


def _mask(counts: Array, mask_value: float) -> Array:
    return np.where(counts, np.float32(0), np.float32(mask_value))
