"""For models that stretch every picture to one square, which always takes the same number of tokens."""

from collections.abc import Iterator

from pydantic import PositiveInt

from foveal.media.outline import Outline
from foveal.media.pictures import Picture
from foveal.media.resizing import resized
from foveal.prompt.inputs import Colours, Feed, Framing, Inputs, Layout

_OUTLINE = Outline((1, 1, 1))


class OneSquareInputs(Inputs):
    takes_video = False

    side: PositiveInt
    patch: PositiveInt
    picture_tokens: PositiveInt
    colours: Colours

    def lay_out_picture(self, picture: Picture, framing: Framing) -> Layout:
        framing.check_room(self.side**2, "this model's fixed input size")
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

    def tokens(self, outline: Outline) -> int | None:
        return self.picture_tokens if outline == _OUTLINE else None
