"""Qwen2-VL's patches and positions, for pictures alone."""

from typing import ClassVar

from foveal.errors import RequestError
from foveal.families.qwen_tower.inputs import ThreeAxisInputs, check_aspect
from foveal.media.outline import Kind, Outline, Size
from foveal.media.videos import Video
from foveal.prompt.inputs import Framing, Layout


class StillInputs(ThreeAxisInputs):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<|image|>", "video": "<|image|>"}
    takes_video = False

    video: None = None  # type: ignore[assignment]

    def picture_size(self, size: Size, framing: Framing) -> Size:
        """A patch holds a picture once for each of its frames, and the pixel limits count every copy."""
        check_aspect(size)
        if min(size) < self.unit:
            scale = self.unit / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        most = self.ceiling(framing, self.image.max_pixels, self.frames)
        return self.fit(size, framing, self.image.min_pixels, most, self.frames)

    def lay_out_video(self, video: Video, framing: Framing) -> Layout:
        raise RequestError(
            "This model takes images, and no video. Give some of the video's frames as images."
        )

    def tokens(self, outline: Outline) -> int | None:
        return None if outline.times else super().tokens(outline)

    def box_space(self, outline: Outline) -> Size | None:
        return None
