"""The tensors of a checkpoint's weight files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foveal.checkpoint.pickles import list_pickled
from foveal.checkpoint.stored import Stored, numpy_type
from foveal.errors import ModelError


def list_tensors(shards: Sequence[Path]) -> Iterator[Stored]:
    for shard in shards:
        yield from list_pickled(shard) if shard.suffix == ".bin" else _list_safetensors(shard)


def _list_safetensors(shard: Path) -> Iterator[Stored]:
    with _opened(shard) as file:
        for name in file.keys():  # noqa: SIM118  (not a dict)
            view = file.get_slice(name)
            yield Stored(name, shard, tuple(view.get_shape()), view.get_dtype(), partial(_read, shard, name))


def _read(shard: Path, name: str, rows: slice) -> NDArray[Any]:
    numpy_type("BF16")  # safetensors looks that type up by its name
    # Mapped pages count as this process's memory until the file closes, so it is opened for each chunk.
    with _opened(shard) as file:
        view = file.get_slice(name)
        values: NDArray[Any] = view[rows] if view.get_shape() else file.get_tensor(name).reshape(1)
    return values


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{shard} is not a whole safetensors file ({error}). Fetch it again.") from error
