"""A tensor in a checkpoint's file."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats, Weight
from foveal.errors import ModelError

_CHUNK_VALUES = 1 << 21
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def numpy_type(stored: str) -> np.dtype[Any]:
    """Importing ml_dtypes adds bfloat16 to NumPy. That can take a second, so it is done on first use."""
    import ml_dtypes  # noqa: F401

    return np.dtype(DTYPES[stored])


@dataclass(frozen=True)
class Stored:
    """A tensor, as its file's header describes it."""

    name: str
    shard: Path
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[slice], NDArray[Any]]  # returns a copy of the given rows; a lone number counts as one

    def weight(self, shape: tuple[int, ...]) -> Weight:
        """The tensor, which must have the shape that the config gives it."""
        if self.dtype not in DTYPES:
            raise ModelError(
                f"The tensor {self.name} is {self.dtype}, and Foveal reads {', '.join(DTYPES)}. "
                "Use the unquantised checkpoint."
            )
        if self.shape != shape:
            raise ModelError(
                f"The tensor {self.name} has shape {list(self.shape)}, but the config needs {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        if 0 in shape:
            raise ModelError(f"The tensor {self.name} has no rows of values. The checkpoint is damaged.")
        return Weight(self.name, shape, lambda: map(self._checked, self._chunks()))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for rows in self._chunks():
            digest.update(rows.view(np.uint8).data)
        return digest.digest()

    def _chunks(self) -> Iterator[NDArray[Any]]:
        step = max(1, _CHUNK_VALUES // math.prod(self.shape[1:]))
        count = self.shape[0] if self.shape else 1
        for start in range(0, count, step):
            yield self.read(slice(start, min(start + step, count)))

    def _checked(self, rows: NDArray[Any]) -> Floats:
        floats = rows.astype(np.float32, copy=False)
        # A lone number is a bound of a clamp, and is infinite where there is no limit.
        if not (np.isfinite(floats) if self.shape else ~np.isnan(floats)).all():
            raise ModelError(f"The tensor {self.name} holds NaN or infinity. The checkpoint is damaged.")
        return floats
