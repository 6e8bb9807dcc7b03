"""A message's parts as text and opened media, within the server's limits. No path gets past here."""

import io
import re
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from starlette.concurrency import run_in_threadpool

from foveal.errors import MediaError
from foveal.media import pictures
from foveal.media.documents import Document
from foveal.media.encoded import EncodedMedium
from foveal.media.files import as_data_url, from_base64
from foveal.media.opening import Opened, keeping_warnings, open_named
from foveal.media.outline import Size
from foveal.media.paging import Paging
from foveal.media.pictures import Picture
from foveal.media.videos import from_frames
from foveal.options import SERVER_DEFAULTS
from foveal.prompt.messages import DETAILS, Attachment, checked_text
from foveal.prompt.vision_inputs import VisionInputs, required
from foveal.server import protocol
from foveal.server.capacity import Held
from foveal.server.embeds import encoded_image, encoded_video
from foveal.server.errors import Refusal
from foveal.server.media_work import check_renders, in_media_thread
from foveal.server.pixel_limits import with_pixel_limits
from foveal.server.settings import Settings
from foveal.server.sources import Sources

_FRAMES = "data:video/jpeg;base64,"  # vLLM's form for frames that are already sampled
_MOST_FRAMES = 1024
_NAME_IN_URL = re.compile(r"data:[^,]{0,200}?;name=([^;,]{1,4096})[;,]")
_LONGEST_NAME = 255


class Contents:
    """Reads the messages of one request, and counts their parts and media against the limits."""

    def __init__(self, settings: Settings, vision: VisionInputs | None, held: Held) -> None:
        self._settings, self._sources, self._count = settings, Sources(settings, held), 0
        self._vision, self._held, self._parts = vision, held, 0
        self._pdf_pages: list[tuple[Picture, str]] = []  # each with its file's name

    async def read(self, parts: protocol.Parts) -> list[str | Attachment]:
        read: list[str | Attachment] = []
        self._parts += len(parts)
        if self._parts > 4 * protocol.MOST_PARTS:
            raise Refusal(f"The request has over {4 * protocol.MOST_PARTS:,} parts. Send fewer.")
        for part in parts:
            if isinstance(part, protocol.Text):
                read.append(checked_text(part.text))
            else:
                self._add(1)
                self._held.progress.file = name = (
                    _file_name(part) or f"Attachment {self._count} ({part.type})"
                )
                read += with_pixel_limits(await self._medium(part, name), part, self._settings)
        return read

    async def check_pages(self) -> None:
        """Render each page of the PDFs once. This is slow, so it comes after the quick refusals."""
        progress = self._held.progress
        progress.pages += len(self._pdf_pages)
        while self._pdf_pages:
            page, progress.file = self._pdf_pages.pop(0)
            await check_renders(page, progress.file, self._held)
            progress.pages_rendered += 1

    async def _medium(self, part: protocol.Medium, name: str) -> list[Attachment]:
        if isinstance(part, protocol.Embeds):
            return [Attachment(await run_in_threadpool(encoded_image, part.image_embeds, name))]
        if isinstance(part, protocol.VideoEmbeds):
            vision = required(self._vision)
            return [Attachment(await run_in_threadpool(encoded_video, part.video_embeds, vision, name))]
        if isinstance(part, protocol.File):
            link = protocol.Link(url=as_data_url(part.file.file_data))
        else:
            link = part.video_url if isinstance(part, protocol.Video) else part.image_url
        if (video := isinstance(part, protocol.Video)) and link.url.startswith(_FRAMES):
            shown = [await run_in_threadpool(_frames, link.url.removeprefix(_FRAMES), name)]
        else:
            shown = await self._opened(await self._sources.read(link.url, name), name, video)
        return [Attachment(self._checked(each, name), DETAILS[link.detail]) for each in shown]

    async def _opened(self, data: bytes, name: str, video: bool) -> list[Opened]:
        show = partial(self._shown, data, name, video)
        if await run_in_threadpool(pictures.format_of, io.BytesIO(data), name):
            size = await run_in_threadpool(pictures.animation_size, data, name) if video else None
            if size is None:
                return await run_in_threadpool(show)
            # Opening an animation decodes all its frames, to learn how long each is shown.
            if excess := self._excess(size, name):
                raise MediaError(f"{excess} Resize it.")
            return await in_media_thread(show, self._held)
        shown = await in_media_thread(show, self._held)
        self._pdf_pages += [(each, name) for each in shown if isinstance(each, Picture)]
        return shown

    def _shown(self, data: bytes, name: str, video: bool) -> list[Opened]:
        opened = open_named(data, name, video=video)
        if not isinstance(opened, Document):
            return [opened]
        self._add(opened.count - 1)
        return [*opened.chosen(Paging())]

    def _add(self, count: int) -> None:
        self._count += count
        if self._count > (most := self._settings.max_media):
            raise Refusal(
                f"The request has at least {self._count} images, videos and pages, and the limit "
                f"is {most} (--max-media). Send fewer."
            )

    def _excess(self, size: Size, name: str) -> str | None:
        (width, height), most = size, self._settings.max_input_pixels
        if width * height <= most:
            return None
        return f"{name} is {width}x{height}, and the limit is {most:,} pixels (--max-input-pixels)."

    def _checked(self, medium: Opened, name: str) -> Opened:
        if isinstance(medium, EncodedMedium) or not (excess := self._excess(medium.size, name)):
            return medium
        most = self._settings.max_input_pixels
        # The default only bounds memory, and must let a phone's photo in. A lower limit was chosen to refuse.
        lenient = most >= SERVER_DEFAULTS["max_input_pixels"]
        if lenient and isinstance(medium, Picture) and (reduced := medium.within(most)):
            return replace(
                reduced, warnings=(*medium.warnings, f"{excess} It was decoded at a reduced size.")
            )
        raise MediaError(f"{excess} Resize it.")


def _file_name(part: protocol.Medium) -> str:
    """The name that the client gave the medium, if any. It is only for messages, and never a path."""
    name = ""
    if isinstance(part, protocol.File):
        name = part.file.filename or ""
    elif isinstance(part, protocol.Image | protocol.Video):
        link = part.video_url if isinstance(part, protocol.Video) else part.image_url
        name = unquote(found[1]) if (found := _NAME_IN_URL.match(link.url)) else ""
    # Warnings go to the log, where a line break or a terminal's escape code could forge an entry.
    return "".join(each if each.isprintable() else " " for each in name[:_LONGEST_NAME]).strip()


@keeping_warnings
def _frames(data: str, name: str) -> Opened:
    if data.count(",") >= _MOST_FRAMES:
        raise MediaError(f"{name} has over {_MOST_FRAMES:,} frames. Send fewer.")
    return from_frames([pictures.from_file(from_base64(each, name), name) for each in data.split(",")])
