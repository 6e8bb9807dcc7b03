"""The tensors of a file that `torch.save` wrote: a zip of one pickle and the raw storages that it views.

A pickle can name any function to be called. Here no name is ever imported: the few that describe tensors
become plain records, and any other is refused.
"""

import io
import pickle
import pickletools
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from foveal.checkpoint.stored import Stored, numpy_type
from foveal.errors import MediaError, ModelError, explain

_MAX_PICKLE_BYTES = 64 << 20  # each tensor takes about a hundred bytes of the pickle
_MAX_SINGLE_PICKLE_BYTES = 4096
_STORAGES = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_NAME_LENGTHS = struct.Struct("<26xHH")  # a zip member's header: the lengths of its name and its extra field


class _View(BaseModel):
    dtype: str
    storage: str
    offset: NonNegativeInt  # the offset and the strides are in elements, not bytes
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each function is a new one.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: dict(
                    storage, offset=offset, shape=shape, strides=strides
                )
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", _ if kind := re.fullmatch(r"(\w+)Storage", name):
                return _STORAGES.get(kind[1], kind[1])
        raise _NotTensorDataError(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, storage, *_ = identity
        return {"dtype": dtype, "storage": storage}


class _NotTensorDataError(Exception):
    """The pickle names something that is not tensor data."""


def list_pickled(shard: Path) -> list[Stored]:
    with _explained(shard), shard.open("rb") as file, zipfile.ZipFile(file) as archive:
        members, listed = _contents(archive)
        tensors = []
        for name, view in TypeAdapter(dict[str, _View]).validate_python(listed).items():
            storage = members[f"data/{view.storage}"]
            file.seek(storage.header_offset)
            lengths = _NAME_LENGTHS.unpack(file.read(_NAME_LENGTHS.size))
            read = partial(_read, shard, file.tell() + sum(lengths), storage.file_size, view)
            tensors.append(Stored(name, shard, view.shape, view.dtype, read))
        return tensors


def lone_tensor(data: bytes, name: str) -> NDArray[Any]:
    """Read the single tensor that `torch.save(tensor)` wrote, which is how vLLM's clients send embeddings."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members, listed = _contents(archive, _MAX_SINGLE_PICKLE_BYTES)
            view = _View.model_validate(listed)
            storage = archive.read(members[f"data/{view.storage}"])
        tensor = _viewed(storage, view, numpy_type(view.dtype))
        if tensor.nbytes > len(storage):
            raise ValueError("it repeats its values")
    except Exception as error:  # a damaged pickle can raise any kind
        raise MediaError(
            f"{name} is not one dense tensor as torch.save writes it ({error!r:.100})."
        ) from error
    return tensor


def _contents(
    archive: zipfile.ZipFile, most: int = _MAX_PICKLE_BYTES
) -> tuple[dict[str, zipfile.ZipInfo], Any]:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
        raise ValueError("it is compressed")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("its numbers are big-endian")
    if members["data.pkl"].file_size > most:
        raise ValueError(f"its list of tensors is over {most:,} bytes")
    data = archive.read(members["data.pkl"])
    # The unpickler grows its memo up to any index that a PUT names, so a huge index would exhaust memory.
    if any("PUT" in step.name and place > len(data) for step, place, _ in pickletools.genops(data)):  # type: ignore[operator]
        raise ValueError("its pickle is malformed")
    return members, _Unpickler(io.BytesIO(data)).load()


def _viewed(storage: Any, view: _View, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The tensor as a view of `storage`. NumPy refuses a view that reaches outside its buffer."""
    strides = [stride * dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, dtype, storage, view.offset * dtype.itemsize, strides)


def _read(shard: Path, start: int, size: int, view: _View, rows: slice) -> NDArray[Any]:
    dtype = numpy_type(view.dtype)
    with _explained(shard):
        storage = np.memmap(shard, np.uint8, "r", start, size)  # mapped per chunk, to release its pages
        return np.atleast_1d(_viewed(storage, view, dtype))[rows].copy()


@contextmanager
def _explained(shard: Path) -> Iterator[None]:
    try:
        yield
    except _NotTensorDataError as error:
        raise ModelError(
            f"{shard} is a pickle that names {error!s:.100}, which is not tensor data. Foveal runs no code "
            "from a checkpoint. If you trust the file, save its weights as safetensors."
        ) from error
    except Exception as error:  # a damaged pickle can raise any kind
        reason = explain(error) if isinstance(error, ValidationError) else repr(error)
        raise ModelError(
            f"{shard} is not a whole dictionary of tensors in the format of PyTorch 1.6 or later "
            f"({reason:.200}). Fetch it again, or save its weights as safetensors."
        ) from error
