"""Every picture is stretched to one square, and takes the same number of tokens."""

from PIL import Image

from foveal.errors import RequestError
from foveal.families.processor_settings import CLIP_MEAN, CLIP_STD
from foveal.families.square_inputs import OneSquareInputs
from foveal.media.outline import Kind, Outline, Size
from foveal.media.videos import Video
from foveal.prompt.inputs import THOUSANDTHS, Colours, Framing, Layout


class SquareInputs(OneSquareInputs):
    trims_answer = False  # the base model continues the user's own text

    colours: Colours = Colours(
        resample=Image.Resampling.BICUBIC, rescale=1 / 255, mean=CLIP_MEAN, std=CLIP_STD
    )

    def placeholder(self, kind: Kind) -> str:
        return "<imgpad>"

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        raise RequestError(
            "Qwen-VL takes images, and no video. Give some of the video's frames as images, or choose "
            "Qwen2-VL."
        )

    def fill(self, slot: str, outline: Outline) -> str:
        return slot * self.picture_tokens

    def box_space(self, outline: Outline) -> Size | None:
        return THOUSANDTHS
