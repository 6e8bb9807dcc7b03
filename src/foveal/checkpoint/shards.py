"""The tensors of a checkpoint's weight files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foveal.checkpoint.pickles import list_pickled
from foveal.checkpoint.stored import Stored, numpy_type
from foveal.errors import ModelError


def list_tensors(shards: Sequence[Path]) -> Iterator[Stored]:
    for shard in shards:
        yield from list_pickled(shard) if shard.suffix == ".bin" else _list_safetensors(shard)


def is_from_mlx(shard: Path) -> bool:
    if shard.suffix == ".bin":
        return False
    with _explained(shard), safe_open(shard, framework="numpy") as file:
        return bool((file.metadata() or {}).get("format") == "mlx")


def _list_safetensors(shard: Path) -> Iterator[Stored]:
    """The safetensors library checks the file, and its values are then read directly.

    The library cannot give FP8 to NumPy. It also keeps the pages that it has read in memory until the file
    closes, and parses the header at each opening, which is slow for a mixture's thousands of tensors.
    """
    with _explained(shard), safe_open(shard, framework="numpy") as checked, shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in checked.keys():  # noqa: SIM118  (not a dict)
            view = checked.get_slice(name)
            shape, dtype = tuple(view.get_shape()), view.get_dtype()
            start = file.tell() + header[name]["data_offsets"][0]
            yield Stored(name, shard, shape, dtype, partial(_read, shard, start, shape[1:], dtype))


def _read(shard: Path, start: int, row: tuple[int, ...], dtype: str, rows: slice) -> NDArray[Any]:
    values = np.empty((rows.stop - rows.start, *row), numpy_type(dtype))
    with _explained(shard), shard.open("rb") as file:
        file.seek(start + rows.start * values[:1].nbytes)
        if file.readinto(values.view(np.uint8).data) != values.nbytes:
            raise OSError("it ends too soon")
    return values


@contextmanager
def _explained(shard: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise ModelError(f"{shard} is not a whole safetensors file ({error}). Fetch it again.") from error
