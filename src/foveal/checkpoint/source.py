"""A checkpoint in a directory or on the hub."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from foveal.checkpoint.hub import Repository
from foveal.errors import ModelError, explain
from foveal.manifest import user_path

Settings = TypeVar("Settings", bound=BaseModel)

_SETTINGS_FILES = (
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
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or a directory's name
    revision: str  # a commit, or a fingerprint of a directory's files
    root: Path
    repository: Repository | None = None
    _fetched: set[str] = field(default_factory=set, init=False)

    def file(self, name: str) -> Path | None:
        """One of the small files, if the checkpoint has it."""
        if not (self.root / name).is_file():
            self._fetch(_SETTINGS_FILES)
        return self.root / name if (self.root / name).is_file() else None

    def identity(self) -> str:
        """Differs whenever the compiled model could: a snapshot used offline may lack some files."""
        present = [name for name in _SETTINGS_FILES if self.file(name)]
        return hashlib.sha256(repr((self.revision, present)).encode()).hexdigest()[:16]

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
        self._fetch([_SINGLE, _INDEX])
        if (self.root / _SINGLE).is_file():
            return [self.root / _SINGLE]
        weight_map = self.json(_INDEX).get("weight_map")
        if not weight_map and self.repository and self.repository.is_offline:
            raise ModelError(self.repository.not_downloaded)
        if not weight_map or not isinstance(weight_map, dict):
            raise ModelError(
                f"{self.name} has no {_SINGLE} and no {_INDEX} that lists shards. "
                "Foveal reads safetensors; save the checkpoint in that format."
            )
        names = sorted(set(map(str, weight_map.values())))
        self._fetch(names)
        for name in names:
            if Path(name).name != name or not (self.root / name).is_file():
                raise ModelError(f"{self.name} lacks the shard {name}, which {_INDEX} lists. Fetch it again.")
        return [self.root / name for name in names]

    def _fetch(self, names: Sequence[str]) -> None:
        if self.repository and not self._fetched.issuperset(names):
            self.repository.download(self.revision, names)
            self._fetched.update(names)


def locate(
    source: str | Path, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Checkpoint:
    path = user_path(source)
    if os.path.isfile(path):
        raise ModelError(f"{source} is a file. Give the checkpoint's directory, or a hub id.")
    if not os.path.isdir(path):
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
        if path.is_file() and (path.name in (*_SETTINGS_FILES, _INDEX) or path.suffix == ".safetensors"):
            stat = path.stat()
            digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()[:40]
