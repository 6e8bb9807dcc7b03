"""The vision encoder's output for an image or a video, and the safetensors file that stores it."""

import hashlib
import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field, PositiveInt

from foveal.errors import MediaError, explain, writing
from foveal.manifest import check_format
from foveal.media.files import read_file
from foveal.media.outline import Kind, Outline, Size
from foveal.paths import user_path

_FORMAT = 1
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header

Seconds = Annotated[float, Field(ge=0, le=1e7)]


class _Description(BaseModel):
    format: int = _FORMAT
    grid: tuple[PositiveInt, PositiveInt, PositiveInt]
    times: tuple[Seconds, ...]
    duration: Annotated[Seconds, Field(gt=0)] | None
    model: str | None = None  # the identity of the model that made it
    source: str | None = None  # that model's name
    size: tuple[PositiveInt, PositiveInt] | None = None  # of the picture that it was made from


class EncodedMedium:
    """The vision encoder's output for an image or a video. Pass it in `media` to skip the vision encoder.

    `Model.encode` makes one. To make your own, give `embeddings` shaped (tokens, width) and their `grid`
    (time, height, width). A video also needs the `times` of its sampled frames, in seconds. Its `duration`
    defaults to one step past the last of them.
    """

    def __init__(
        self,
        embeddings: ArrayLike,
        grid: Sequence[int],
        *,
        times: Sequence[float] = (),
        duration: float | None = None,
    ) -> None:
        try:
            stated = {
                "grid": np.ravel(grid).tolist(),
                "times": np.ravel(times).tolist(),
                "duration": duration,
            }
            self._description = _Description.model_validate(stated)
            self._embeddings = np.array(np.asarray(embeddings), np.float32, order="C")
        except (TypeError, ValueError, RuntimeError) as error:
            raise MediaError(f"These values do not make a valid EncodedMedium: {explain(error)}.") from error
        if self._embeddings.ndim != 2 or not np.isfinite(self._embeddings).all():
            raise MediaError(
                "Embeddings must be finite numbers shaped (tokens, width), but these have shape "
                f"{self._embeddings.shape} or contain NaN or infinity."
            )
        if self.grid[0] > 1 and not self.times:
            raise MediaError(f"The grid {self.grid} describes a video. Give the times of its frames too.")
        self._embeddings.flags.writeable = False  # the caches are keyed by its hash

    @property
    def embeddings(self) -> NDArray[np.float32]:
        return self._embeddings

    @property
    def grid(self) -> tuple[int, int, int]:
        return self._description.grid

    @property
    def kind(self) -> Kind:
        return self._outline.kind

    @property
    def times(self) -> tuple[float, ...]:
        return self._description.times

    @property
    def duration(self) -> float | None:
        if self._description.duration is not None or not self.times:
            return self._description.duration
        first, last = min(self.times), max(self.times)
        return last + ((last - first) / (len(self.times) - 1) if last > first else 1.0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. Its path can be passed in `media`, or given on the command line."""
        metadata = {"foveal": self._description.model_dump_json()}
        with writing(os.fspath(path)):
            user_path(path).write_bytes(safetensors.numpy.save({"embeddings": self._embeddings}, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        return cls._parse(read_file(user_path(path), limit=None), os.fspath(path))

    def __repr__(self) -> str:
        return f"<EncodedMedium {self.kind}: {len(self._embeddings)} tokens, grid {self.grid}>"

    @classmethod
    def _parse(cls, data: bytes, name: str) -> Self:
        try:
            tensors = safetensors.numpy.load(data)
            header = json.loads(
                data[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")]
            )
            stated: dict[str, Any] = json.loads(header["__metadata__"]["foveal"])
            check_format(name, stated["format"], _FORMAT, MediaError)
            return cls._described(tensors["embeddings"], _Description.model_validate(stated))
        except safetensors.SafetensorError as error:
            raise MediaError(f"{name} is not a whole safetensors file ({error}). Save it again.") from error
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise MediaError(
                f"{name} is not a saved EncodedMedium. Wrap embeddings in foveal.EncodedMedium, and save "
                "that."
            ) from error

    @classmethod
    def _made(
        cls, embeddings: ArrayLike, outline: Outline, size: Size | None, model: str, source: str
    ) -> Self:
        timing = {"times": outline.times, "duration": outline.duration or None}
        return cls._described(
            embeddings, _Description(grid=outline.grid, size=size, model=model, source=source, **timing)
        )

    @classmethod
    def _described(cls, embeddings: ArrayLike, description: _Description) -> Self:
        medium = cls(embeddings, description.grid, times=description.times)
        medium._description = description
        return medium

    @property
    def _outline(self) -> Outline:
        return Outline(self.grid, self.times, self.duration or 0.0)

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self._embeddings.data).digest()

    def _check_model(self, identity: str, source: str) -> None:
        if self._description.model not in (None, identity):
            raise MediaError(
                f"This image or video was encoded by another model: {self._description.source} "
                f"({self._description.model:.8}), not {source} ({identity:.8}). Encode it again."
            )


def is_safetensors(start: bytes) -> bool:
    return start[4 : _LENGTH_BYTES + 2] == b'\0\0\0\0{"'
