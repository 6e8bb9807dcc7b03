"""The tensors of safetensors files."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foveal.checkpoint.weight import Floats, Weight
from foveal.errors import ModelError

_CHUNK_VALUES = 1 << 21
_DTYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Stored:
    """A tensor, as its file's header describes it."""

    name: str
    shard: Path
    shape: tuple[int, ...]
    dtype: str

    def weight(self, shape: tuple[int, ...], settings: str = "config.json") -> Weight:
        """The tensor, which must have the shape that the file `settings` gives it."""
        if self.dtype not in _DTYPES:
            raise ModelError(
                f"The tensor {self.name} is {self.dtype}, and Foveal reads {', '.join(_DTYPES)}. "
                "Use the unquantised checkpoint."
            )
        if self.shape != shape:
            raise ModelError(
                f"The tensor {self.name} has shape {list(self.shape)}, but the config needs {list(shape)}. "
                f"Check that {settings} belongs to these weights."
            )
        return Weight(self.name, shape, lambda: map(self._checked, self._chunks()))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for rows in self._chunks():
            digest.update(rows.view(np.uint8).data)
        return digest.digest()

    def _chunks(self) -> Iterator[NDArray[Any]]:
        step = max(1, _CHUNK_VALUES // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            # Mapped pages count as this process's memory until the file closes, so open it per chunk.
            with _opened(self.shard) as file:
                rows = file.get_slice(self.name)[start : min(start + step, self.shape[0])]
            yield rows

    def _checked(self, rows: NDArray[Any]) -> Floats:
        floats = rows.astype(np.float32, copy=False)
        if not np.isfinite(floats).all():
            raise ModelError(f"The tensor {self.name} holds NaN or infinity. The checkpoint is damaged.")
        return floats


def list_tensors(shards: Sequence[Path]) -> Iterator[Stored]:
    for shard in shards:
        with _opened(shard) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                view = file.get_slice(name)
                yield Stored(name, shard, tuple(view.get_shape()), view.get_dtype())


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{shard} is not a whole safetensors file ({error}). Fetch it again.") from error
