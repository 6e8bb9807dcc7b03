"""The settings that transformers' image and video processors share."""

from PIL.Image import Resampling
from pydantic import PositiveFloat

from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.prompt.inputs import Colours

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class ColourSettings(CheckpointSettings):
    resample: Resampling = Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)

    def colours(self) -> Colours:
        return Colours(
            resample=self.resample,
            rescale=self.rescale_factor if self.do_rescale else 1.0,
            mean=self.image_mean if self.do_normalize else (0.0, 0.0, 0.0),
            std=self.image_std if self.do_normalize else (1.0, 1.0, 1.0),
        )
