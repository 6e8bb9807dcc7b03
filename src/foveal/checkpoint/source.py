"""A checkpoint in a directory or on the hub."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from foveal.checkpoint.hub import Repository
from foveal.errors import ModelError, explain
from foveal.manifest import user_path

Settings = TypeVar("Settings", bound=BaseModel)

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    _INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or a directory's name
    revision: str  # a commit, or a fingerprint of a directory's files
    root: Path
    repository: Repository | None = None

    def file(self, name: str) -> Path | None:
        """One of the small files, if the checkpoint has it."""
        return self.root / name if name in self._small_files else None

    def identity(self) -> str:
        """Differs whenever the compiled model could: a snapshot used offline may lack some files."""
        return hashlib.sha256(repr((self.revision, sorted(self._small_files))).encode()).hexdigest()[:16]

    def text(self, name: str) -> str | None:
        path = self.file(name)
        try:
            return None if path is None else path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"Cannot read {path}: {error}.") from error

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file; empty if there is no such file."""
        text = self.text(name)
        try:
            data = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{self.root / name} is not valid JSON: {error}.") from error
        if not isinstance(data, dict):
            raise ModelError(f"{self.root / name} must hold a JSON object.")
        return data

    def parse(self, kind: type[Settings], data: Mapping[str, Any], where: str) -> Settings:
        try:
            return kind.model_validate(data)
        except ValidationError as error:
            raise ModelError(f"Cannot compile {self.name}: in {where}, {explain(error)}.") from error

    def shards(self) -> list[Path]:
        """The weight files. This is the call that downloads them."""
        weight_map = self.json(_INDEX).get("weight_map")
        if (self.root / _SINGLE).is_file() or not isinstance(weight_map, dict):
            names, cure = [_SINGLE], "Foveal reads safetensors; save the checkpoint in that format"
        else:
            names, cure = sorted(set(map(str, weight_map.values()))), f"{_INDEX} lists it; fetch it again"
        for name in names:
            if self.repository and Path(name).name == name:
                self.repository.fetch_large(self.revision, name)
            if Path(name).name != name or not (self.root / name).is_file():
                raise ModelError(f"{self.name} has no {name}. {cure}.")
        return [self.root / name for name in names]

    @cached_property
    def _small_files(self) -> frozenset[str]:
        if self.repository:
            self.repository.fetch_small(self.revision, _SMALL_FILES)
        return frozenset(name for name in _SMALL_FILES if (self.root / name).is_file())


def locate(
    source: str | Path, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Checkpoint:
    path = user_path(source)
    if os.path.isfile(path):  # noqa: PTH113  (see user_path)
        raise ModelError(f"{source} is a file. Give the checkpoint's directory, or a hub id.")
    if not os.path.isdir(path):  # noqa: PTH112
        repository = Repository(str(source), revision, token, offline)
        root = repository.snapshot()
        return Checkpoint(str(source), root.name, root, repository)
    if revision is not None:
        raise ModelError(f"{source} is a directory, so it has no revisions. Leave the revision out.")
    if not (path / "config.json").is_file():
        raise ModelError(f"{source} has no config.json and no foveal.json, so it holds no model.")
    root = path.resolve()
    return Checkpoint(root.name, _fingerprint(root), root)


def _fingerprint(root: Path) -> str:
    """Changes whenever a file that the compiler reads is written, added or removed."""
    digest = hashlib.sha256()
    for path in sorted(root.iterdir()):
        if path.is_file() and (path.name in _SMALL_FILES or path.suffix == ".safetensors"):
            stat = path.stat()
            digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()[:40]
