"""A checkpoint's tensors, read a few rows at a time and all accounted for."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foveal.errors import ModelError

Floats = NDArray[np.float32]
_CHUNK_VALUES = 1 << 21
_DTYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory. `chunks()` yields it in float32, cut along its first axis."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[Floats]]

    def map(self, change: Callable[[Floats], Floats]) -> "Weight":
        return Weight(self.name, self.shape, lambda: map(change, self.chunks()))

    def as_matrix(self) -> "Weight":
        columns = math.prod(self.shape[1:])
        return Weight(
            self.name, (self.shape[0], columns), lambda: (rows.reshape(-1, columns) for rows in self.chunks())
        )

    def equals(self, other: "Weight") -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.chunks(), other.chunks()))


def stack(parts: Sequence[Weight]) -> Weight:
    """The parts' rows, one after another."""
    name = "+".join(part.name for part in parts)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Weight(name, shape, lambda: (rows for part in parts for rows in part.chunks()))


@dataclass(frozen=True)
class _Entry:
    shard: Path
    shape: tuple[int, ...]
    dtype: str


class Tensors:
    def __init__(self, shards: Sequence[Path]) -> None:
        self.on_read: Callable[[int], object] = lambda values: None
        self._entries: dict[str, _Entry] = {}
        for shard in shards:
            with _opened(shard) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in self._entries:
                        raise ModelError(
                            f"The tensor {name} is in both {self._entries[name].shard} and {shard}."
                        )
                    view = file.get_slice(name)
                    self._entries[name] = _Entry(shard, tuple(view.get_shape()), view.get_dtype())
        self._unclaimed = set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def parameters(self) -> int:
        return sum(math.prod(entry.shape) for entry in self._entries.values())

    def take(self, name: str, *shape: int) -> Weight:
        """Claim a tensor, which must have this shape."""
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(
                f"The tensor {name} is missing. Check that config.json belongs to these weights."
            )
        if entry.dtype not in _DTYPES:
            raise ModelError(
                f"The tensor {name} is {entry.dtype}, and Foveal reads {', '.join(_DTYPES)}. "
                "Use the unquantised checkpoint."
            )
        if entry.shape != shape:
            raise ModelError(
                f"The tensor {name} has shape {list(entry.shape)}, but the config needs {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        self._unclaimed.discard(name)
        return Weight(name, shape, lambda: self._chunks(name, entry))

    def skip(self, name: str) -> None:
        """Leave a tensor out on purpose, if it is there."""
        self._unclaimed.discard(name)

    def check_all_taken(self) -> None:
        if self._unclaimed:
            first, *others = sorted(self._unclaimed)
            more = f" (and {len(others)} more)" if others else ""
            raise ModelError(
                f"The tensor {first}{more} is left over: the model that config.json describes has no place "
                "for it. Check that config.json belongs to these weights."
            )

    def _chunks(self, name: str, entry: _Entry) -> Iterator[Floats]:
        step = max(1, _CHUNK_VALUES // math.prod(entry.shape[1:]))
        for start in range(0, entry.shape[0], step):
            # Mapped pages count as this process's memory until the file closes, so open it per chunk.
            with _opened(entry.shard) as file:
                rows = file.get_slice(name)[start : min(start + step, entry.shape[0])].astype(np.float32)
            if not np.isfinite(rows).all():
                raise ModelError(f"The tensor {name} holds NaN or infinity. The checkpoint is damaged.")
            self.on_read(rows.size)
            yield rows


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{shard} is not a whole safetensors file ({error}). Fetch it again.") from error
