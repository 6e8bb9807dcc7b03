"""Lays out images, videos and encoded media for one model."""

from dataclasses import dataclass, replace

import numpy as np

from foveal.errors import MediaError, RequestError
from foveal.media.encoded import EncodedMedium
from foveal.media.excerpts import excerpt
from foveal.media.opening import Opened
from foveal.media.outline import Outline
from foveal.media.pictures import Picture
from foveal.media.stillness import steadied
from foveal.media.videos import MAX_FRAMES, Video, check_frames
from foveal.prompt.inputs import Framing, Inputs, Layout, Span

_MOST_FRAMES_A_STEP = 16
_NO_MIN_PIXELS = "min_pixels has no effect, because this model's preprocessing has no such setting."


@dataclass(frozen=True)
class VisionInputs:
    inputs: Inputs
    feature_width: int
    source: str
    identity: str | None  # None for a checkpoint whose weights have not been read
    sees: bool = True  # False for a text-only export, whose prompts still take the family's form

    @property
    def placeholders(self) -> set[str]:
        return {self.inputs.placeholder("image"), self.inputs.placeholder("video")}

    def lay_out(self, medium: Opened, framing: Framing) -> Layout:
        auto = framing.detail == "auto"
        ignored = (_NO_MIN_PIXELS,) if framing.min_pixels and not self.inputs.takes_min_pixels else ()
        if isinstance(medium, Picture):
            layout = self.inputs.lay_out_picture(medium, framing)
            return replace(
                layout, size=medium.size, skips_repeats=auto, warnings=(*medium.warnings, *ignored)
            )
        if isinstance(medium, Video):
            layout = self._lay_out_video(medium, framing)
            return replace(layout, skips_repeats=auto, warnings=(*medium.warnings, *ignored))
        if medium.times and framing.wants_excerpt:
            raise MediaError(
                "An encoded video cannot be cut. Give start and end when you encode it, and not here."
            )
        return self._lay_out_encoded(medium)

    def frames_a_step(self, grid: tuple[int, int, int]) -> int:
        """How many of a video's frames make one step along the time axis of this grid."""
        if not self.inputs.takes_video:
            raise MediaError(f"{self.source} takes no video. Send images, or choose another model.")
        for frames in range(1, _MOST_FRAMES_A_STEP + 1):
            if self.inputs.tokens(Outline(grid, (0.0,) * (grid[0] * frames))) is not None:
                return frames
        raise MediaError(f"{self.source} has no grid {grid} for a video. See the grids in docs/media.md.")

    def makes_same_prompt(self, first: EncodedMedium, second: EncodedMedium) -> bool:
        """Whether the model gives two videos the same text around their tokens, and the same positions."""
        inputs, layouts = self.inputs, [self._lay_out_encoded(each) for each in (first, second)]
        texts = [{slot: inputs.fill(slot, each.outline) for slot in inputs.slots()} for each in layouts]
        positions = [inputs.positions(each.tokens, [Span(each, np.arange(each.tokens))]) for each in layouts]
        return texts[0] == texts[1] and np.array_equal(positions[0], positions[1])

    def _lay_out_video(self, video: Video, framing: Framing) -> Layout:
        """A family samples an excerpt as it would a whole video. The frames keep their times in the file."""
        framing.check_times()  # a batch's line can give one of the two, and its command the other
        if framing.max_frames:  # so that choosing them is quick, and an excess still shows
            framing = framing.model_copy(update={"max_frames": min(framing.max_frames, 2 * MAX_FRAMES)})
        video, offset = excerpt(video, framing.start, framing.end, framing.fps)
        layout = self.inputs.lay_out_video(steadied(video) if framing.detail == "auto" else video, framing)
        check_frames(
            len(layout.outline.times), "The set of frames sampled from a video", "Lower --fps or --max-frames"
        )
        if not offset:
            return layout
        # Without rounding, a sum just below a whole second would be written as the second before.
        times = tuple(round(offset + time, 9) for time in layout.outline.times)
        return replace(layout, outline=replace(layout.outline, times=times))

    def _lay_out_encoded(self, medium: EncodedMedium) -> Layout:
        if self.identity is not None:
            medium._check_model(self.identity, self.source)
        outline = medium._outline
        tokens = self.inputs.tokens(outline)
        if tokens is None:
            frames = f" over {len(outline.times)} frames" if outline.times else ""
            raise MediaError(
                f"{self.source} has no grid {outline.grid}{frames}. See the grids in docs/media.md."
            )
        if medium.embeddings.shape != (tokens, self.feature_width):
            raise MediaError(
                f"For the grid {outline.grid}, {self.source} takes embeddings shaped "
                f"{(tokens, self.feature_width)}, not {medium.embeddings.shape}."
            )
        return Layout(
            outline=outline,
            tokens=tokens,
            key=(medium._digest, outline),
            features=medium.embeddings,
            size=medium._description.size,
        )


def required(vision: VisionInputs | None) -> VisionInputs:
    if vision is None or not vision.sees:
        raise RequestError(
            "This model reads only text. Leave the images, videos and PDFs out, or choose another model."
        )
    return vision
