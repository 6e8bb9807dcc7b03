"""The bytes that a medium's URL stands for. Only data URLs, unless the settings allow more."""

import asyncio
import os
from pathlib import Path

import httpx2
from starlette.concurrency import run_in_threadpool

from foveal.errors import MediaError
from foveal.media.files import from_data_url, read_file
from foveal.server.capacity import Held
from foveal.server.errors import Refusal
from foveal.server.file_urls import path_of
from foveal.server.settings import Settings

_MOST_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}


class Sources:
    """Reads the media URLs of one request. Together they may give as many bytes as its body may have."""

    def __init__(self, settings: Settings, held: Held) -> None:
        self._settings, self._held, self._left = settings, held, settings.max_body_bytes
        self._deadline = asyncio.get_running_loop().time() + settings.fetch_timeout

    async def read(self, url: str, name: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return await run_in_threadpool(from_data_url, url, name)
        if scheme in _PORTS:
            return await self._fetch(url)
        if scheme == "file":
            path, size = await run_in_threadpool(self._local, url)
            self._spend(size)
            return await run_in_threadpool(read_file, path, size)
        raise MediaError(f"{name} is not a data, http, https or file URL: {url:.40}. Send a data URL.")

    def _local(self, url: str) -> tuple[Path, int]:
        folder = self._settings.allowed_local_media_path
        if folder is None:
            raise MediaError(
                "This server reads no files from its own disk. Send a data URL, or see "
                "--allowed-local-media-path."
            )
        try:
            path = Path(os.path.realpath(path_of(url, folder)))
            found = path.is_relative_to(folder) and path.is_file()
        except (OSError, ValueError):
            found = False
        if not found:  # one message, so that it tells nothing of what lies outside
            raise MediaError(f"{url:.200} is not a file in the directory that this server may read.")
        return path, path.stat().st_size

    async def _fetch(self, given: str) -> bytes:
        try:
            url = self._allowed(httpx2.URL(given))
            async with (
                asyncio.timeout_at(self._deadline),
                httpx2.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client,
            ):
                for _ in range(_MOST_REDIRECTS + 1):
                    async with client.stream("GET", url) as response:
                        if not response.next_request:
                            return await self._content(response)
                        url = self._allowed(response.next_request.url)
        except TimeoutError as error:
            seconds = self._settings.fetch_timeout
            raise MediaError(
                f"{given:.200} did not arrive within {seconds:g} s (--fetch-timeout)."
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OverflowError) as error:
            raise MediaError(f"Cannot fetch {given:.200}: {error or type(error).__name__}.") from error
        raise MediaError(f"{given:.200} redirects more than {_MOST_REDIRECTS} times.")

    def _allowed(self, url: httpx2.URL) -> httpx2.URL:
        host = f"[{url.host}]" if ":" in url.host else url.host
        allowed = {each.lower() for each in self._settings.allowed_media_domains}
        if url.scheme not in _PORTS or allowed.isdisjoint([host, f"{host}:{url.port or _PORTS[url.scheme]}"]):
            raise MediaError(
                f"This server may not fetch from {url.scheme}://{url.netloc.decode():.200}. "
                "Send a data URL, or see --allowed-media-domains."
            )
        return url

    async def _content(self, response: httpx2.Response) -> bytes:
        if response.status_code != 200:
            raise MediaError(f"{response.url!s:.200} answered with status {response.status_code}.")
        chunks = []
        async for chunk in response.aiter_raw():  # raw, as a small compressed body can be a huge one
            self._spend(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            limit = self._settings.max_body_bytes
            raise Refusal(f"The request's media are over the limit of {limit:,} bytes (--max-body-mb).", 413)
        self._held.take(size)
