"""An answer's fingerprint: a hash of everything that shaped it, and of no file's name or place."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from foveal.api.batches.lines import copied
from foveal.api.settings import LoadSettings
from foveal.errors import RequestError
from foveal.frontend.frontend import split_request
from foveal.frontend.settings import RequestSettings
from foveal.manifest import Manifest
from foveal.media.files import remembered_digest
from foveal.paths import is_file, user_path
from foveal.prompt.messages import change_paths

Fingerprint = str | RequestError | None  # or the reason why a request has none

# The manifest's fields that say where a model came from and where it runs, and its list of files.
_NOT_THE_MODEL = {"source", "base", "revision", "format", "edition", "placement", "files", "checksums"}


class Fingerprinter:
    """Computes the fingerprints of one batch's requests, for the compiled model with this manifest."""

    def __init__(self, manifest: Manifest, loading: LoadSettings, settings: RequestSettings) -> None:
        self._model = model_fingerprint(manifest, loading)
        self._settings, self._defaults = settings, manifest.sampling

    def of_each(self, requests: Iterable[Mapping[str, Any]]) -> list[Fingerprint]:
        found: list[Fingerprint] = []
        for request in requests:
            try:
                found.append(self.of(request))
            except RequestError as error:
                found.append(error)
        return found

    def of(self, request: Mapping[str, Any]) -> str | None:
        """None if a medium is a pipe, which can be read only once. A bad request raises RequestError."""
        prompt, _, settings = split_request(request, self._settings)
        prompt, settings = copied(prompt), settings.with_defaults(self._defaults)
        contents = {path: _content(path) for path in media_paths(request)}
        if None in contents.values():
            return None
        change_paths(prompt, lambda path: contents[path] or "")
        _drop_passwords(prompt)
        schema = settings.grammar.schema if settings.grammar else "null"
        media = [contents[path] for path in request["media"]]
        return digest([self._model, prompt, media, schema, changed_settings(settings)])


def model_fingerprint(manifest: Manifest, loading: LoadSettings) -> str:
    # Quantised weights may round differently on each machine, so the checkpoint's weights stand for them.
    skipped = (*manifest.editable, *([".data"] if manifest.fingerprint else []))
    files = {  # only an old export lacks checksums, and then the model's name is its folder
        name: manifest.checksums.get(name) or _content(f"{loading.model}/{name}")
        for name in manifest.files
        if not name.endswith(skipped)
    }
    described = manifest.model_dump(mode="json", exclude=_NOT_THE_MODEL, exclude_defaults=True)
    # The other load settings choose the model, which the manifest describes, or only how fast it runs.
    return digest([described, files, {"context": loading.usable_context(manifest.context)}])


def changed_settings(settings: RequestSettings) -> dict[str, Any]:
    """The settings that differ from their defaults, so that a new option outdates no earlier answer."""
    changed = settings.model_dump(exclude_defaults=True, exclude={"password", "grammar"})
    if "tools" in changed:  # as text, because the order of their keys shapes the prompt
        changed["tools"] = json.dumps(changed["tools"])
    return changed


def media_paths(request: Mapping[str, Any]) -> list[str]:
    """The paths in `media` and inside the messages. Some may be data URLs."""
    paths = list(request["media"])

    def note(path: str) -> str:
        paths.append(path)
        return path

    change_paths(request["prompt"], note)
    return paths


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _content(name: str) -> str | None:
    if name.startswith(("data:", "http://", "https://")):
        return name
    path = user_path(name)
    with suppress(OSError, ValueError):  # then the attempt to hash it says why it cannot be read
        if path.is_fifo() or path.is_char_device():
            return None
    return remembered_digest(path.absolute() if is_file(path) else path)


def _drop_passwords(messages: Any) -> None:
    """A password changes no answer, and guesses at it could be tested against a hash that covered it."""
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                for part in parts:
                    for holder in (part, *part.values()) if isinstance(part, dict) else ():
                        if isinstance(holder, dict):
                            holder.pop("password", None)
