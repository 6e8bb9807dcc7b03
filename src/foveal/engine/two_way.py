"""The runs of visual tokens that attend to each other, in a decoder that lets them."""

import numpy as np
from numpy.typing import NDArray

from foveal.errors import RequestError
from foveal.prompt.inputs import Prompt
from foveal.runtime.state.memory import LONGEST_TWO_WAY_RUN


def visual_runs(prompt: Prompt) -> list[range]:
    """Each unbroken run of visual tokens, such as a picture or one frame of a video."""
    return unbroken_runs(np.concatenate([np.empty(0, np.int64), *(span.rows for span in prompt.spans)]))


def unbroken_runs(rows: NDArray[np.int64]) -> list[range]:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]


def check_runs(prompt: Prompt) -> None:
    if (longest := max(map(len, visual_runs(prompt)), default=0)) > LONGEST_TWO_WAY_RUN:
        raise RequestError(
            f"An image takes {longest:,} tokens. This model must prefill all of an image's tokens in one "
            f"step, and Foveal's limit for such a step is {LONGEST_TWO_WAY_RUN:,}. Lower --max-pixels."
        )
