"""Checks a prompt or OpenAI-style messages, and opens their media."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from pydantic import ValidationError

from foveal.errors import MediaError, RequestError, explain
from foveal.media.documents import Document
from foveal.media.encoded import EncodedMedium
from foveal.media.files import as_data_url, from_data_url
from foveal.media.opening import Medium, Opened, open_medium, open_pages
from foveal.media.outline import Kind
from foveal.media.paging import Paging
from foveal.media.pictures import has_more
from foveal.media.videos import Video
from foveal.options import Detail
from foveal.progress import log
from foveal.prompt.grammars import check_depth
from foveal.prompt.inputs import Framing

Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("role", "content", "name", "reasoning", "reasoning_content", "tool_calls", "tool_call_id")
DETAILS: dict[str | None, Detail | None] = {
    None: None,
    "auto": None,
    "high": "full",
    "original": "full",
    "low": "low",
}


@dataclass(frozen=True)
class Attachment:
    medium: Opened
    detail: Detail | None = None  # None leaves the choice to the request
    pixel_limits: Mapping[str, int] = field(default_factory=dict)  # its own min_pixels and max_pixels

    @property
    def kind(self) -> Kind:
        if isinstance(self.medium, EncodedMedium):
            return self.medium.kind
        return "video" if isinstance(self.medium, Video) else "image"


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Attachment, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)  # others for the template, such as tool_calls

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def without_media(self) -> "Turn":
        texts = tuple(part for part in self.parts if isinstance(part, str))
        return Turn(self.role, texts or ("",), self.fields)


def with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Merge all system turns into one at the start, with a blank line between their texts."""
    parts = [part for turn in turns if turn.role == "system" for part in turn.parts]
    media = [part for part in parts if isinstance(part, Attachment)]
    text = "\n\n".join(part for part in parts if isinstance(part, str) and part)
    return [Turn("system", (*media, text)), *(turn for turn in turns if turn.role != "system")]


class Viewing(Framing, Paging):
    """The settings that choose a medium's pages, frames and resolution."""


def read_turns(prompt: str | Messages, media: Sequence[Medium], viewing: Viewing | None = None) -> list[Turn]:
    """`media` go first in the last user turn."""
    viewing = viewing or Viewing()
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise RequestError("A prompt must be a string, or a list of one or more messages.")
    if not isinstance(media, list | tuple):
        raise RequestError(f"media must be a list, not {type(media).__name__}. Wrap a single file in a list.")
    turns = [_read_turn(message, viewing) for message in prompt]
    if media:
        last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
        if last is None:
            raise RequestError(
                "Images, videos and PDFs are attached to a user message, but there is none. Add one."
            )
        attachments = [Attachment(each) for medium in media for each in read_shown(medium, viewing)]
        parts = [each for each in turns[last].parts if each != ""]  # a template may add a line break to each
        turns[last] = Turn("user", (*attachments, *parts), turns[last].fields)
    return turns


def turn_of(message: Mapping[str, Any], parts: Sequence[str | Attachment]) -> Turn:
    """The turn of a message whose content has already been read as `parts`."""
    role = "system" if message["role"] == "developer" else str(message["role"])
    if not parts and role != "assistant":
        raise RequestError(
            f"A {role} message has no content. Give it a string, or a list of one or more parts."
        )
    fields = {
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
        "reasoning_content": message.get("reasoning") or message.get("reasoning_content") or None,
    }
    for key, value in fields.items():
        if not isinstance(value, str | None):
            raise RequestError(f"A message's {key} must be a string, not {value!r:.40}.")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"A message's tool_calls must be a list, not {calls!r:.40}.")
        fields["tool_calls"] = [_tool_call(each) for each in calls]
    return Turn(role, tuple(parts) or ("",), {key: each for key, each in fields.items() if each is not None})


def _read_turn(message: object, viewing: Viewing) -> Turn:
    if (
        not isinstance(message, Mapping)
        or "role" not in message
        or not message.keys() & {"content", "tool_calls"}
    ):
        raise RequestError(f"A message needs a role and a content, but this one is {message!r:.80}.")
    if str(message["role"]) not in _ROLES:
        raise RequestError(f"{message['role']!r:.40} is not a role. Use one of: {', '.join(_ROLES)}.")
    for key, value in message.items():
        if key not in _KEYS and value:
            raise RequestError(f"Messages cannot have {key!r:.40}. Leave it out.")
    content = message.get("content")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple | None):
        raise RequestError("A message's content must be a string, or a list of one or more parts.")
    return turn_of(message, [each for part in content or () for each in _parts(part, viewing)])


def _tool_call(call: Any) -> dict[str, Any]:
    """A call as templates take it. Its arguments are an object, which they write out themselves."""
    match call:
        case {"function": {"name": str(name), **others}}:
            arguments = others.get("arguments") or {}
        case _:
            raise RequestError(
                f"Each of tool_calls needs a function with a name and arguments, but one is {call!r:.80}."
            )
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The arguments of the call to {name:.40} are not JSON: {error}.") from error
    check_depth(arguments, "A call's arguments")
    function = {"name": name, "arguments": arguments}
    # A template may pair a result that has no tool_call_id with a call that has no id.
    id_ = {"id": str(call["id"])} if call.get("id") else {}
    return {**id_, "type": "function", "function": function}


def check_not_audio(part: object) -> None:
    match part:
        case {"type": "audio" | "audio_url" | "input_audio" as kind}:
            raise RequestError(
                f"A message has an {kind} part, but Foveal takes no audio, even for a model that can hear. "
                "Send a transcript as text."
            )


def _parts(part: object, viewing: Viewing) -> Sequence[str | Attachment]:
    check_not_audio(part)
    match part, _medium_in(part):
        case {"type": "text", "text": str(text)}, _:
            return [checked_text(text)]
        case {"type": str(kind), **beside}, (holder, key):
            inside = holder.keys() - {"url", "detail"} if key == "url" else set()
            if kind.startswith("video") and (stray := beside.keys() - {kind} | inside):
                raise RequestError(
                    f"A video part cannot have {min(map(str, stray))!r:.40}. Give it as an option of the "
                    "whole request."
                )
            own = {**beside, **holder}
            if times := own.keys() & {"start", "end"}:
                raise RequestError(f"A part cannot have {min(times)!r}. Give it as an option of the request.")
            detail = own.get("detail")
            if not isinstance(detail, str | None) or detail not in DETAILS:
                raise RequestError(f"The detail of {kind} must be low, high or auto, not {detail!r:.40}.")
            medium = as_data_url(holder[key]) if key == "file_data" else holder[key]
            if kind.startswith("video"):
                shown: Sequence[Opened] = [read_medium(medium, video=True)]
            else:
                shown = read_shown(medium, _with_own_paging(viewing, own))
            return [Attachment(each, DETAILS[detail], _pixel_limits(own)) for each in shown]
    raise RequestError(
        f"This is not a part of a message: {part!r:.80}. "
        'Use {"type": "text", "text": ...}, {"type": "image", "image": ...}, '
        '{"type": "image_url", "image_url": {"url": ...}}, the same with video in place of image, '
        'or {"type": "file", "file": ...}.'
    )


def _pixel_limits(part: Mapping[Any, Any]) -> dict[str, int]:
    try:
        own = Framing(min_pixels=part.get("min_pixels"), max_pixels=part.get("max_pixels"))
    except ValidationError as error:
        raise RequestError(f"A part of a message is invalid: {explain(error)}.") from error
    return own.model_dump(include={"min_pixels", "max_pixels"}, exclude_none=True)


def _with_own_paging(viewing: Viewing, part: Mapping[Any, Any]) -> Viewing:
    try:
        own = Paging.model_validate(part)
    except ValidationError as error:
        raise RequestError(f"A part of a message is invalid: {explain(error)}.") from error
    return viewing.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})


def _medium_in(part: Any) -> tuple[Any, str] | None:
    """The mapping that holds a part's medium, and its key there."""
    match part:
        case {"type": "file", "file": {"file_data": str()} as holder}:
            return holder, "file_data"
        case {"type": "image" | "video" | "file" as kind} if kind in part:
            return part, kind
        case {"type": "image_url" | "video_url" as kind} if kind in part:
            match part[kind]:
                case str():
                    return part, kind
                case {"url": str()} as holder:
                    return holder, "url"
    return None


def change_paths(messages: object, change: Callable[[str], str]) -> None:
    """Pass each path in the messages through `change`, in place. Whatever is malformed is left as it is."""
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                for holder, key in filter(None, map(_medium_in, parts)):
                    match holder[key]:
                        case str(path) if key != "file_data":
                            holder[key] = change(path)
                        case list(frames):
                            holder[key] = [change(each) if isinstance(each, str) else each for each in frames]


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode at character {error.start}. Send UTF-8."
        ) from error
    return text


def read_medium(medium: Any, *, video: bool = False) -> Opened:
    """A medium as `open_medium` takes it, or a data URL."""
    return open_medium(_from_url(medium), video=video)


def read_pages(medium: Any, viewing: Viewing | None = None) -> Opened | Document:
    """Open a medium or a document. With fps, max_frames, start or end, an animation is opened as a video."""
    viewing = viewing or Viewing()
    video = bool(viewing.fps or viewing.max_frames or viewing.wants_excerpt)
    if isinstance(medium, Image.Image) and (video or viewing.pages) and has_more(medium):
        log.warning(
            "Only the current frame of a Pillow image is used. For all its pages or frames, give its file."
        )
    return open_pages(_from_url(medium), viewing.password, video=video)


def shown_of(opened: Opened | Document, paging: Paging) -> Sequence[Opened]:
    """A document's chosen pages, or else the medium."""
    return opened.chosen(paging) if isinstance(opened, Document) else [opened]


def read_shown(medium: Any, viewing: Viewing) -> Sequence[Opened]:
    return shown_of(read_pages(medium, viewing), viewing)


def _from_url(medium: Any) -> Any:
    if isinstance(medium, str) and medium.startswith("data:"):
        return from_data_url(medium, "A data URL")
    if isinstance(medium, str) and medium.startswith(("http://", "https://")):
        raise MediaError(f"Foveal fetches no URLs. Download {medium:.200} and give its path.")
    return medium
