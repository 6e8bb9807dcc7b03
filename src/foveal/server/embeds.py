"""The parts `image_embeds` and `video_embeds`: a vision encoder's output, in the form that vLLM takes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.pickles import lone_tensor
from foveal.errors import MediaError
from foveal.media.encoded import EncodedMedium
from foveal.media.files import from_base64
from foveal.media.videos import MAX_FRAMES, check_frames
from foveal.prompt.vision_inputs import VisionInputs
from foveal.server import protocol


def encoded_image(given: protocol.Tensors, name: str) -> EncodedMedium:
    rows = _rows(_tensor(given.image_embeds, name))
    return EncodedMedium(rows, _grid(given.image_grid_thw or [1, 1, 1], name))


def encoded_video(given: protocol.VideoTensors, vision: VisionInputs, name: str) -> EncodedMedium:
    """A step of the grid's time axis stands for one frame or for several, depending on the model."""
    tensor = _tensor(given.video_embeds, name)
    grid = _grid(given.video_grid_thw or [tensor.shape[-3] if tensor.ndim > 2 else 1, 1, 1], name)
    rows, steps = _rows(tensor), grid[0]
    check_frames(steps, name)
    frames = vision.frames_a_step(grid)
    check_frames(steps * frames, name)

    def evenly(step_s: float) -> EncodedMedium:
        times = [frame * step_s / frames for frame in range(steps * frames)]
        return EncodedMedium(rows, grid, times=times, duration=given.duration or steps * step_s)

    step_s = None if given.second_per_grid_ts is None else _step_length(given.second_per_grid_ts, name)
    if given.timestamps is not None:
        times, duration = _times(given.timestamps, name), given.duration
        if len(times) == steps and frames > 1:
            spacing = (times[-1] - times[0]) / max(steps - 1, 1)
            times, step_s = [each for each in times for _ in range(frames)], step_s or spacing
        if duration is None and step_s:
            duration = step_s * len(times) / frames
        return EncodedMedium(rows, grid, times=times, duration=duration)
    if step_s or given.duration:
        return evenly(step_s or (given.duration or 0) / steps)
    if not vision.makes_same_prompt(medium := evenly(1), evenly(60)):
        raise MediaError(
            f"{name} does not give the times of its frames, which {vision.source} needs. "
            "Send an object with video_embeds and one of timestamps, second_per_grid_ts and duration."
        )
    return medium


def _tensor(encoded: str, name: str) -> NDArray[Any]:
    return lone_tensor(from_base64(encoded, name), name)


def _rows(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.reshape(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])


def _numbers(given: str | float | Sequence[Any], name: str, most: int) -> list[Any]:
    """The values of a saved tensor or of JSON, flat. It stops at one more than `most`, so an excess shows."""
    if isinstance(given, str):
        # Through its digits, 0.45 in float32 stays 0.45, and so is rounded in a prompt as the client meant.
        return [float(str(each)) for each in np.ravel(_tensor(given, name))[: most + 1]]
    rows = given if isinstance(given, Sequence) else [given]
    return [each for row in rows for each in (row if isinstance(row, list) else [row])][: most + 1]


def _grid(given: str | Sequence[Any], name: str) -> tuple[int, int, int]:
    sizes = _numbers(given, name, 3)
    if len(sizes) != 3 or not all(each >= 1 and each % 1 == 0 for each in sizes):
        raise MediaError(
            f"The grid of {name} must be three whole numbers from 1 up, for one image or video, not {sizes}."
        )
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def _times(given: str | Sequence[Any], name: str) -> list[float]:
    times = _numbers(given, name, MAX_FRAMES)
    check_frames(len(times), name)
    if not times or times != sorted(times):
        raise MediaError(f"The timestamps of {name} must be one or more times in seconds, earliest first.")
    return times


def _step_length(given: str | float | Sequence[float], name: str) -> float:
    seconds = _numbers(given, name, 1)
    if len(seconds) != 1 or not seconds[0] > 0:
        raise MediaError(f"The second_per_grid_ts of {name} must be one number above 0, not {seconds}.")
    return float(seconds[0])
