"""VideoChat-Flash: UMT or InternVideo2 over clips of four frames, token merging, and a Qwen2 decoder."""

from typing import TYPE_CHECKING

from foveal.families.family import Family
from foveal.families.videochat_flash.config import MODEL_TYPE, read
from foveal.families.videochat_flash.inputs import ClipInputs

if TYPE_CHECKING:
    from foveal.families.genai import GenaiVision


def genai(inputs: ClipInputs) -> "GenaiVision":
    from foveal.families.videochat_flash.genai import vision  # needed only to compile

    return vision(inputs)


FAMILY = Family("videochat_flash", (MODEL_TYPE,), read, ClipInputs, genai=genai)
