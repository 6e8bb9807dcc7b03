"""Each pair of video frames is preceded by a timestamp in text, and gets positions as a picture does."""

import math
from collections.abc import Sequence

from foveal.families.qwen_tower.inputs import ThreeAxisInputs
from foveal.media.outline import Outline, Size
from foveal.media.videos import spread
from foveal.prompt.inputs import Framing

_START, _END = "<|vision_start|>", "<|vision_end|>"


class StampedInputs(ThreeAxisInputs):
    def slots(self) -> set[str]:
        # Each pair gets its own markers, in place of the template's.
        return super().slots() | {_START + self.placeholder("video") + _END}

    def fill(self, slot: str, outline: Outline) -> str:
        if outline.kind == "image":
            return super().fill(slot, outline)
        _, rows, columns = outline.grid
        visual = _START + self.placeholder("video") * (rows * columns // self.merge**2) + _END
        groups = (outline.times[at : at + self.frames] for at in range(0, len(outline.times), self.frames))
        return "".join(f"<{(times[0] + times[-1]) / 2:.1f} seconds>{visual}" for times in groups)

    def time_blocks(self, outline: Outline) -> Sequence[Sequence[int]]:
        return [[0]] * outline.grid[0]

    def choose_frames(self, count: int, rate: float, fps: float, most: int) -> Sequence[int]:
        return spread(count, min(max(int(count / rate * fps), self.video.min_frames), most))

    def frame_size(self, size: Size, count: int, framing: Framing) -> Size:
        least, most = self.video.min_pixels, self.video.max_pixels  # of all frames together
        if self.video.token_cap:
            most = count * max(min(self.video.token_cap * self.unit**2, most // count), int(least * 1.05))
        if min(size) < self.unit:
            scale = self.unit / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        count = math.ceil(count / self.frames) * self.frames
        return self.fit(size, framing, least, self.ceiling(framing, most, count), count)
