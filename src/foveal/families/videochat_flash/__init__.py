"""VideoChat-Flash: InternVideo2 over clips of four frames, token merging, and a Qwen2 decoder."""

from foveal.families.family import Family
from foveal.families.videochat_flash.config import MODEL_TYPE, read
from foveal.families.videochat_flash.inputs import ClipInputs

FAMILY = Family("videochat_flash", (MODEL_TYPE,), read, ClipInputs)
