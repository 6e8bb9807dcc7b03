"""A tensor in a checkpoint's file."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats, Seekable, Weight
from foveal.errors import ModelError

_CHUNK_VALUES = 1 << 21
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OF_QUANTISED = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


def numpy_type(stored: str) -> np.dtype[Any]:
    """Importing ml_dtypes adds bfloat16 to NumPy. That can take a second, so it is done on first use."""
    import ml_dtypes  # noqa: F401

    return np.dtype((DTYPES | _OF_QUANTISED)[stored])


def chunk_rows(
    shape: tuple[int, ...], rows: slice = slice(None), *, multiple: int = 1, quantised: bool = False
) -> list[slice]:
    """Cuts some of a tensor's rows into chunks. Each but the last has a `multiple` of them."""
    first, stop, _ = rows.indices(shape[0])
    values = _CHUNK_VALUES // 2 if quantised else _CHUNK_VALUES  # widening takes memory of its own
    step = max(1, values // (multiple * math.prod(shape[1:]))) * multiple
    return [slice(start, min(start + step, stop)) for start in range(first, stop, step)]


def check_shape(name: str, stored: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if stored != needed:
        raise ModelError(
            f"The tensor {name} has shape {list(stored)}, but the config needs {list(needed)}. "
            "Check that config.json belongs to these weights."
        )
    if 0 in stored:
        raise ModelError(f"The tensor {name} has no rows of values. The checkpoint is damaged.")


def finite(name: str, values: NDArray[Any]) -> Floats:
    floats = values.astype(np.float32, copy=False)
    if not np.isfinite(floats).all():
        raise ModelError(f"The tensor {name} holds NaN or infinity. The checkpoint is damaged.")
    return floats


@dataclass(frozen=True, slots=True)  # a quantised mixture has a hundred thousand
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
                f"The tensor {self.name} is {self.dtype}, and no quantization_config in config.json says how "
                "to read it. Use the unquantised checkpoint."
            )
        check_shape(self.name, self.shape, shape)
        floats = Seekable(lambda rows: map(self._checked, self.chunks(rows)), shape[0] if shape else 1)
        return Weight(self.name, shape, floats)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for rows in self.chunks():
            digest.update(rows.view(np.uint8).data)
        return digest.digest()

    def chunks(self, rows: slice = slice(None)) -> Iterator[NDArray[Any]]:
        """The values in their stored type. A single number counts as one row."""
        return map(self.read, chunk_rows(self.shape or (1,), rows))

    def whole(self) -> NDArray[Any]:
        return np.concatenate(list(self.chunks()))

    def _checked(self, rows: NDArray[Any]) -> Floats:
        floats = rows.astype(np.float32, copy=False)
        # A lone number is a bound of a clamp, and is infinite where there is no limit.
        return floats if not self.shape and np.isinf(floats).all() else finite(self.name, floats)
