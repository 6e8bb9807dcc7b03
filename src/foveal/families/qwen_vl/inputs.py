"""Every picture is stretched to one square, and takes the same number of tokens."""

from collections.abc import Iterator

from PIL import Image
from pydantic import PositiveInt

from foveal.errors import RequestError
from foveal.families.processor_settings import CLIP_MEAN, CLIP_STD
from foveal.media.outline import Kind, Outline, Size
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.media.videos import Video
from foveal.prompt.inputs import THOUSANDTHS, Colours, Feed, Framing, Inputs, Layout

_OUTLINE = Outline((1, 1, 1))


class SquareInputs(Inputs):
    takes_video = False
    trims_answer = False  # the base model continues the user's own text

    side: PositiveInt
    patch: PositiveInt
    picture_tokens: PositiveInt
    colours: Colours = Colours(
        resample=Image.Resampling.BICUBIC, rescale=1 / 255, mean=CLIP_MEAN, std=CLIP_STD
    )

    def placeholder(self, kind: Kind) -> str:
        return "<imgpad>"

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        framing.check_room(self.side**2, "this model's one view")
        picture = framing.reduced(picture, (self.side, self.side))

        def feeds() -> Iterator[Feed]:
            square = resized(picture.decode(), (self.side, self.side), self.colours.resample)
            yield {"pixel_values": self.colours.normalise(square)[None]}

        return Layout(
            outline=_OUTLINE,
            tokens=self.picture_tokens,
            key=picture.digest,
            passes=1,
            patches=(self.side // self.patch) ** 2,
            feeds=feeds,
        )

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        raise RequestError(
            "Qwen-VL takes pictures, and no video. Give some of its frames, or choose Qwen2-VL."
        )

    def tokens(self, outline: Outline) -> int | None:
        return self.picture_tokens if outline == _OUTLINE else None

    def fill(self, slot: str, outline: Outline) -> str:
        return slot * self.picture_tokens

    def box_space(self, outline: Outline) -> Size | None:
        return THOUSANDTHS
