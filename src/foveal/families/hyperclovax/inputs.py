"""Qwen2.5-VL's patches at plain running positions, in a template that describes each medium."""

import json
from typing import Any, ClassVar

from foveal.families.qwen_tower.inputs import PatchInputs
from foveal.media.outline import Kind, Outline

_DURATION = "<|video_duration|>"
# The template shows a file's name to the model. With a fixed name, only the content affects the answer.
_FILE_NAMES = {"image": "a.jpg", "video": "a.mp4"}


class MimeInputs(PatchInputs):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<|IMAGE_PAD|>", "video": "<|VIDEO_PAD|>"}
    string_roles = ("system", "assistant")

    by_url: bool  # the template takes only image_url parts, and knows a video by its extension

    def part(self, kind: Kind) -> dict[str, Any]:
        return (
            {"type": "image_url", "image_url": {"url": _FILE_NAMES[kind]}} if self.by_url else {"type": kind}
        )

    def slots(self) -> set[str]:
        return super().slots() | {_DURATION}

    def fill(self, slot: str, outline: Outline) -> str:
        return json.dumps(round(outline.duration, 2)) if slot == _DURATION else super().fill(slot, outline)
