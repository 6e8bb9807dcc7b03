"""onnxruntime-genai takes a video's frames as pictures, and stacks them."""

from functools import partial

import numpy as np

from foveal.families.genai import END, PAD, START, GenaiVision, pixel_steps
from foveal.families.videochat_flash.config import MODEL_TYPE
from foveal.families.videochat_flash.inputs import CLIP, TOKENS_A_SIDE, ClipInputs
from foveal.graph.builder import Graph, Value
from foveal.graph.integers import sizes

# The processor puts markers around each frame, and the model never saw any. Here each joins the pad
# beside it into one token, so a clip's rows stay unbroken.
_VISUAL = (PAD, START + PAD, PAD + END)


def vision(inputs: ClipInputs) -> GenaiVision:
    return GenaiVision(
        type=MODEL_TYPE,
        settings={"inputs": {"pixel_values": "pixel_values"}, "num_visual_tokens": TOKENS_A_SIDE**2 // CLIP},
        steps=pixel_steps(inputs.colours, height=inputs.side, width=inputs.side),
        feeds=partial(_feeds, side=inputs.side),
        visual_tokens=_VISUAL,
        added_tokens=(START, END, *_VISUAL),
    )


def _feeds(g: Graph, side: int) -> dict[str, Value]:
    """One frame is a view of a picture. Any other number is cut into clips."""
    pixels = g.input("pixel_values", np.float32, [1, "all_frames", 3, side, side])
    frames = (sizes(g, pixels)[1] - 1).op("Min", 1) * (CLIP - 1) + 1
    ends = [g.constant(each, np.int64) for each in ([-1], [3, side, side])]
    clips = g.op("Reshape", pixels, g.op("Concat", ends[0], frames.reshape(1), ends[1], axis=0))
    g.explain(clips, f"Give one frame, or a multiple of {CLIP}")
    return {"pixel_values": clips}
