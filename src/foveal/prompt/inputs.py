"""What a family says about its media, and the prompt that the engine takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from foveal.media.pictures import Picture
from foveal.options import Detail

Feed = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one medium enters the model. It is known before any pixel is decoded."""

    text: str  # what replaces the template's placeholder: markers, and a placeholder per visual token
    tokens: int
    passes: int  # runs of the vision graph
    feeds: Callable[[], Iterator[Feed]]  # the graph's inputs for each pass
    key: Hashable  # the content, and every setting that shapes the features


@dataclass(frozen=True)
class Span:
    layout: Layout
    rows: NDArray[np.int64]  # where its visual tokens lie in the prompt; markers may come between them


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    positions: NDArray[np.int64]  # [axes, tokens]
    spans: Sequence[Span] = ()

    def keys(self) -> list[Hashable]:
        """One key a token. Two prompts whose keys start alike have the same KV entries that far."""
        keys: list[Hashable] = list(self.token_ids)
        for span in self.spans:
            for row in span.rows:
                keys[row] = span.layout.key
        return keys


class Inputs(BaseModel, ABC):
    """A family's preprocessing. Its fields are saved in the manifest."""

    model_config = ConfigDict(frozen=True)

    @property
    @abstractmethod
    def placeholder(self) -> str:
        """The token that the template writes for a picture."""

    @abstractmethod
    def lay_out(self, picture: Picture, detail: Detail, max_pixels: int | None) -> Layout: ...

    def positions(self, length: int, spans: Sequence[Span]) -> NDArray[np.int64]:
        return running_positions(length)


def running_positions(length: int) -> NDArray[np.int64]:
    return np.arange(length, dtype=np.int64)[None]
