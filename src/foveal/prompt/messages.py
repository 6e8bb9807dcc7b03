"""A prompt or OpenAI-style messages, checked and with their media opened."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal.errors import MediaError, RequestError
from foveal.media.pictures import Medium, Picture, open_picture
from foveal.options import Detail

Messages = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_DETAILS: dict[str | None, Detail | None] = {None: None, "auto": None, "high": "full", "low": "low"}


@dataclass(frozen=True)
class Attachment:
    picture: Picture
    detail: Detail | None = None  # None leaves the choice to the request


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Attachment, ...]


def read_turns(prompt: str | Messages, media: Sequence[Medium]) -> list[Turn]:
    """`media` go first in the last user turn."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise RequestError("A prompt is a string, or a list of one or more messages.")
    if not isinstance(media, list | tuple):
        raise RequestError(f"media is a list, not {type(media).__name__}. Put a single picture in a list.")
    turns = [_turn(message) for message in prompt]
    if media:
        last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
        if last is None:
            raise RequestError("The media need a user message to go in. Add one.")
        attachments = [Attachment(read_medium(medium)) for medium in media]
        turns[last] = Turn("user", (*attachments, *turns[last].parts))
    return turns


def _turn(message: object) -> Turn:
    if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
        raise RequestError(f"A message has a role and a content, and this has not: {message!r:.80}.")
    role, content = _ROLES.get(str(message["role"])), message["content"]
    if role is None:
        raise RequestError(f"{message['role']!r:.40} is not a role. Use one of: {', '.join(_ROLES)}.")
    for key, value in message.items():
        if key not in ("role", "content") and value:
            raise RequestError(f"Messages cannot have {key!r:.40}. Leave it out.")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple) or not content:
        raise RequestError("A message's content is a string, or a list of one or more parts.")
    return Turn(role, tuple(_part(part) for part in content))


def _part(part: object) -> str | Attachment:
    match part:
        case {"type": "text", "text": str(text)}:
            return _checked(text)
        case {"type": "image", "image": medium} | {"type": "image_url", "image_url": str(medium)}:
            return Attachment(read_medium(medium))
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            detail = rest.get("detail")
            if not isinstance(detail, str | None) or detail not in _DETAILS:
                raise RequestError(f"An image_url's detail is low, high or auto, not {detail!r:.40}.")
            return Attachment(read_medium(url), _DETAILS[detail])
    raise RequestError(
        f"This is not a part of a message: {part!r:.80}. "
        'Use {"type": "text", "text": ...}, {"type": "image", "image": ...} '
        'or {"type": "image_url", "image_url": {"url": ...}}.'
    )


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode at character {error.start}. Send UTF-8."
        ) from error
    return text


def read_medium(medium: Any) -> Picture:
    """A medium as `open_picture` takes it, or a data URL."""
    if isinstance(medium, str) and medium.startswith("data:"):
        try:
            medium = base64.b64decode(medium.split(";base64,", 1)[1])
        except (IndexError, ValueError) as error:
            raise MediaError("A data URL must have the form data:image/png;base64,...") from error
    elif isinstance(medium, str) and medium.startswith(("http://", "https://")):
        raise MediaError(f"Foveal fetches no URLs. Download {medium:.200} and give its path.")
    return open_picture(medium)
