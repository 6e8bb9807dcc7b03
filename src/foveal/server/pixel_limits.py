"""Checks the limits on an image's size that a request, or one part of a message, asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.prompt.messages import Attachment
from foveal.server import protocol
from foveal.server.errors import Refusal
from foveal.server.settings import Settings


def check_limits(asked: Mapping[str, Any], settings: Settings) -> None:
    ceilings = {
        "min_pixels": settings.max_pixels,
        "max_pixels": settings.max_pixels,
        "max_frames": settings.max_frames,
    }
    for name, most in ceilings.items():
        if most and asked.get(name, 0) > most:
            raise Refusal(f"{name} is {asked[name]:,}, but this server's limit is {most:,}. Lower it.")
    if "max_pixels" in asked and (least := asked.get("min_pixels", 0)) > asked["max_pixels"]:
        raise Refusal(f"min_pixels is {least:,}, but max_pixels is only {asked['max_pixels']:,}. Lower it.")


def with_pixel_limits(shown: list[Attachment], part: protocol.Medium, settings: Settings) -> list[Attachment]:
    """The media of a part, with the part's own min_pixels and max_pixels."""
    limits = part.pixel_limits if isinstance(part, protocol.Sized) else {}
    check_limits(limits, settings)
    return [replace(each, pixel_limits=limits) for each in shown]
