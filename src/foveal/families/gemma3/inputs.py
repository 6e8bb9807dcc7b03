"""The template writes a picture's start marker. Its visual tokens and the end marker are added here."""

from foveal.errors import RequestError
from foveal.families.square_inputs import OneSquareInputs
from foveal.media.outline import Kind, Outline
from foveal.media.videos import Video
from foveal.prompt.inputs import Framing, Layout

_START, _PLACEHOLDER, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class MarkedInputs(OneSquareInputs):
    def placeholder(self, kind: Kind) -> str:
        return _PLACEHOLDER

    def marker(self, kind: Kind) -> str:
        return _START

    def part(self, kind: Kind) -> dict[str, str]:
        return {"type": "image"}  # the template would drop a video before it could be refused

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        raise RequestError(
            "Gemma 3 takes images, and no video. Give some of the video's frames as images, or choose "
            "Gemma 4."
        )

    def fill(self, slot: str, outline: Outline) -> str:
        return f"\n\n{_START}{_PLACEHOLDER * self.picture_tokens}{_END}\n\n"
