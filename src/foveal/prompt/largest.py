"""The largest request that a model allows, made of dummy input."""

import math
from collections.abc import Iterator
from dataclasses import replace

from PIL import Image

from foveal.media.pictures import MAX_PIXELS, Picture
from foveal.media.videos import from_frames
from foveal.prompt.inputs import Framing, Inputs, Layout


def largest_request(
    inputs: Inputs | None, framing: Framing, context: int, patches: float = math.inf
) -> list[Layout]:
    """One medium that fills the context, in passes as large as a square picture's or frame's can be."""
    if inputs is None:
        return []
    fitting = [
        each
        for each in _dummies(inputs, framing)
        if each.tokens // each.passes < context and each.patches <= patches
    ]
    return [replace(max(fitting, key=lambda each: each.patches), tokens=context)] if fitting else []


def _dummies(inputs: Inputs, framing: Framing) -> Iterator[Layout]:
    """A picture and the shortest video, in every size from the largest down."""
    side = int(MAX_PIXELS**0.5)
    while side > 1:
        picture = Picture((side, side), b"", lambda: Image.new("RGB", (8, 8), "grey"))
        yield inputs.lay_out_picture(picture, framing)
        if inputs.takes_video:
            yield inputs.lay_out_video(from_frames([picture]), framing)
        side = int(side * 0.98)
