"""Foveal 0.1 wrote no fingerprints. It kept a record of each output's lines under FOVEAL_HOME instead."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from foveal.api.batches.fingerprints import changed_settings, digest, media_paths
from foveal.api.batches.lines import Line
from foveal.api.settings import LoadSettings
from foveal.errors import FovealError
from foveal.frontend.settings import RequestSettings
from foveal.home import home
from foveal.manifest import MANIFEST
from foveal.paths import is_file, user_path

_ALWAYS_RECORDED = (
    "detail",
    "max_pixels",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
)
_RECORDED_IF_GIVEN = ("fps", "max_frames", "thinking", "schema", "pages")
_MODEL_FILES = (MANIFEST, "*.safetensors", "*.bin")  # where the model is a directory


class OldRecord:
    """The record has a hash of each line with the model's name and the options, but none of any file.

    The options were hashed as they were typed, so it takes them as `options` beside the parsed `settings`.
    """

    def __init__(
        self, output: Path, loading: LoadSettings, options: Mapping[str, Any], settings: RequestSettings
    ) -> None:
        path = home() / "batches" / hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:32]
        try:
            self._digests = dict(json.loads(path.read_bytes())) if is_file(path) else {}
        except (OSError, ValueError, TypeError) as error:
            raise FovealError(
                f"{path} is damaged. It records which lines {output} has answered. "
                "Delete it to answer those lines again, or give another file."
            ) from error
        self._last_written = output.stat().st_mtime_ns
        recorded = {name: options.get(name) for name in _ALWAYS_RECORDED}
        recorded |= {"detail": settings.detail, "max_tokens": settings.max_tokens, "stop": settings.stop}
        recorded |= {name: options[name] for name in _RECORDED_IF_GIVEN if options.get(name) is not None}
        self._shared = [os.fspath(loading.model), loading.precision, loading.revision, recorded]
        self._shared += [] if loading.hico is None else [{"hico": loading.hico}]
        has_new_options = (
            loading.base or loading.calibrate or changed_settings(settings).keys() - recorded.keys()
        )
        weights = (file for pattern in _MODEL_FILES for file in user_path(loading.model).glob(pattern))
        self._outdated = bool(has_new_options) or self._any_newer(weights)

    def has(self, line: Line) -> bool:
        return line.id in self._digests

    def matches(self, line: Line, request: Mapping[str, Any]) -> bool:
        """Whether the line and the options are the recorded ones, and no file is newer than the output."""
        return (
            not self._outdated
            and self._digests.get(line.id) == digest([line.fields, self._shared])
            and not self._any_newer(map(user_path, media_paths(request)))
        )

    def _any_newer(self, paths: Iterable[Path]) -> bool:
        """A file that was moved or unpacked into place keeps an old mtime, but gets a new ctime."""
        stats = (path.stat() for path in paths if is_file(path))
        return any(max(each.st_mtime_ns, each.st_ctime_ns) > self._last_written for each in stats)
