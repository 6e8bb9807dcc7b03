"""What graphs and calibration give each other: the products to measure, and the weights that it rounded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from foveal.checkpoint.weight import Floats, Weight
from foveal.graph.data import Place

_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Probe:
    """A product that would be quantised to `bits`. Its input and its weight are balanced and rotated."""

    input: ir.Value
    weight: Weight
    bits: int


@dataclass(frozen=True)
class Rounded:
    """A weight that is already quantised, and waits in a file."""

    file: Path
    codes: Place
    scales: Place

    def chunks(self) -> Iterator[tuple[NDArray[np.uint8], Floats]]:
        count = self.codes.shape[0]
        step = max(1, _CHUNK_BYTES * count // self.codes.length)
        with self.file.open("rb") as file:
            for start in range(0, count, step):
                rows = range(start, min(start + step, count))
                yield _read(file, self.codes, rows), _read(file, self.scales, rows)


def _read(file: BinaryIO, place: Place, rows: range) -> NDArray[Any]:
    row_bytes = math.prod(place.shape[1:]) * place.dtype.itemsize
    file.seek(place.offset + rows.start * row_bytes)
    return np.frombuffer(file.read(len(rows) * row_bytes), place.dtype).reshape(len(rows), *place.shape[1:])
