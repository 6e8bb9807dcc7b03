"""The inputs with which stock operators let a picture's tokens see each other.

`layers/mixers/cached_attention.py` says what each is for.
"""

from typing import Any

import numpy as np

from foveal.manifest import mask_value
from foveal.runtime.devices.backend import Array
from foveal.runtime.runners.runner import Segment


def rows(segment: Segment, tokens: int) -> dict[str, Array]:
    """`tokens` is the length of the batch's rows."""
    visual, order = np.flatnonzero(segment.lookaheads), np.arange(tokens, dtype=np.int64)
    order[visual] = tokens + np.arange(len(visual))
    return {"two_way_rows": visual.astype(np.int64), "two_way_order": order}


def masked_keys(segment: Segment, past: int, window: int | None, dtype: np.dtype[Any]) -> dict[str, Array]:
    """For one kind of cache, in which the segment's tokens follow `past` others."""
    lookaheads = segment.lookaheads
    visual = np.flatnonzero(lookaheads)
    places = past + visual
    firsts = np.maximum(places + 1 - window, 0) if window else np.zeros_like(places)
    lasts = places + lookaheads[visual]
    keys = np.arange(firsts[0], lasts[-1] + 1, dtype=np.int64) if len(visual) else np.empty(0, np.int64)
    hidden = (keys < firsts[:, None]) | (keys > lasts[:, None])
    return {"two_way_keys": keys[None], "two_way_mask": hidden * dtype.type(mask_value(dtype == np.float16))}
