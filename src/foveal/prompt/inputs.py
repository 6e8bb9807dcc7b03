"""What a family says about its media, and the prompt that the engine takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from foveal.errors import RequestError
from foveal.media.excerpts import Time
from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.videos import Video
from foveal.options import Detail

Feed = dict[str, NDArray[Any]]
Positions = NDArray[np.int64]  # [axes, tokens]
Fps = Annotated[float, Field(ge=1e-6, le=1000)]

THOUSANDTHS = (1000, 1000)


class Framing(BaseModel):
    """How much of a medium a request wants seen. None leaves a value to the checkpoint."""

    detail: Detail = "full"
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    fps: Fps | None = None
    max_frames: PositiveInt | None = None
    start: Time = None  # in seconds from the beginning of each video
    end: Time = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        self.check_times()
        return self

    def check_times(self) -> None:
        if self.end is not None and self.end <= (start := self.start or 0):
            raise RequestError(
                f"Wrong option: end is at {self.end:.10g} seconds, but it must be later than start, "
                f"which is at {start:.10g}."
            )

    @property
    def wants_excerpt(self) -> bool:
        return self.start is not None or self.end is not None

    def check_room(self, pixels: int, smallest: str) -> None:
        if self.max_pixels is not None and self.max_pixels < pixels:
            raise RequestError(
                f"max_pixels is {self.max_pixels:,}, but {smallest} has {pixels:,} pixels. Give at least "
                "that."
            )

    def reduced(self, picture: Picture, view: Size) -> Picture:
        """The picture for a model that resizes it to `view`. Full detail always decodes every pixel."""
        return picture if self.detail == "full" else picture.reduced_for(view)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one medium enters the model. It is known before any pixel is decoded."""

    outline: Outline
    tokens: int
    key: Hashable  # the content, and every setting that shapes the features or their positions
    passes: int = 0  # runs of the vision graph
    patches: int = 0  # in one of them
    feeds: Callable[[], Iterator[Feed]] = lambda: iter(())  # the graph's inputs for each pass
    skips_repeats: bool = False  # a pass with the pixels of an earlier one takes its features
    order: NDArray[np.int64] | None = None  # of the tokens, if it is not that in which the passes give them
    features: NDArray[np.float32] | None = None  # of an encoded medium, which needs no pass
    size: Size | None = None  # of the user's picture, if it is one and that is known
    warnings: tuple[str, ...] = ()  # those that were given while the medium was opened


@dataclass(frozen=True)
class Span:
    layout: Layout
    rows: NDArray[np.int64]  # where its visual tokens lie in the prompt; markers may come between them


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    positions: Positions
    spans: Sequence[Span] = ()
    rope_choice: int = 0  # of the decoder's sets of rotary frequencies
    # How many of its tokens the next turn of a chat will start with. A template can end a prompt with text,
    # such as "<think>", that it leaves out of earlier turns. None means all of them.
    history_length: int | None = None
    # After a tool's result: the `history_length` of the prompt that ended with the user's question. The next
    # question parts from this prompt there, since the template then drops the reasoning before each call.
    question_length: int | None = None

    @property
    def times(self) -> tuple[tuple[float, ...], ...]:
        """For each video, the times of the frames that the model sees, to the millisecond."""
        videos = (span.layout.outline.times for span in self.spans if span.layout.outline.times)
        return tuple(tuple(dict.fromkeys(round(float(time), 3) for time in times)) for times in videos)

    def keys(self) -> list[Hashable]:
        """One key a token. Two prompts whose keys start alike have the same KV entries that far."""
        keys: list[Hashable] = list(self.token_ids)
        for span in self.spans:
            for row in span.rows:
                keys[row] = span.layout.key
        keys[0] = (self.rope_choice, keys[0])
        return keys


class Inputs(BaseModel, ABC):
    """A family's preprocessing. Its fields are saved in the manifest."""

    model_config = ConfigDict(frozen=True)

    string_roles: ClassVar[tuple[str, ...]] = ()  # the template wants these turns as a string, not as parts
    trims_answer: ClassVar[bool] = True  # a space at its start belongs to the template
    takes_video: ClassVar[bool] = True
    takes_min_pixels: ClassVar[bool] = False
    penalises_prompt: ClassVar[bool] = True  # the repetition penalty covers the prompt's tokens too

    @abstractmethod
    def placeholder(self, kind: Kind) -> str:
        """The token that stands for one visual token."""

    @abstractmethod
    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout: ...

    @abstractmethod
    def lay_out_video(self, video: Video, framing: Framing) -> Layout: ...

    @abstractmethod
    def tokens(self, outline: Outline) -> int | None:
        """How many visual tokens it takes; None if the model has no such grid."""

    @abstractmethod
    def fill(self, slot: str, outline: Outline) -> str:
        """What replaces a slot of the template: markers, and a placeholder for each visual token."""

    def part(self, kind: Kind) -> dict[str, Any]:
        """A medium, as a part of a message for the template."""
        return {"type": kind}

    def marker(self, kind: Kind) -> str:
        """The token with which the template marks the place of a medium."""
        return self.placeholder(kind)

    def markers(self) -> set[str]:
        return {self.marker("image"), self.marker("video")}

    def slots(self) -> set[str]:
        """What the template writes for media. A slot without a marker is about the next medium."""
        return self.markers()

    def positions(self, length: int, spans: Sequence[Span]) -> Positions:
        return running_positions(length)

    def token_map(self, outline: Outline) -> NDArray[np.int64]:
        """[rows, columns]: which visual token lies at each place of a picture, for a retriever."""
        raise NotImplementedError

    def box_space(self, outline: Outline) -> Size | None:
        """A picture's width and height in the coordinates of the model's boxes; None if it writes none."""
        return None


class Colours(BaseModel):
    """How bytes become a tower's numbers."""

    model_config = ConfigDict(frozen=True)

    resample: Image.Resampling
    rescale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def normalise(self, image: Image.Image) -> NDArray[np.float32]:
        """[3, height, width]"""
        levels = (np.arange(256) * self.rescale).astype(np.float32)
        bands = zip(image.split(), self.mean, self.std, strict=True)
        return np.stack(
            [
                ((levels - np.float32(mean)) / np.float32(std)).take(np.asarray(band))
                for band, mean, std in bands
            ]
        )


def running_positions(length: int) -> Positions:
    return np.arange(length, dtype=np.int64)[None]
