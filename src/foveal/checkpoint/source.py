"""A checkpoint in a directory or on the hub."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from foveal.checkpoint.hub import Repository, is_gguf
from foveal.checkpoint.lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_ADVICE,
    PEFT_PREFIX,
    TRAINED_BESIDE,
    Adapter,
    LoraSettings,
)
from foveal.checkpoint.quantised.listing import joined
from foveal.checkpoint.quantised.settings import MODELOPT_CONFIG, Quantisation, converted, read_quantisation
from foveal.checkpoint.shards import list_tensors
from foveal.errors import ModelError, explain
from foveal.paths import is_directory, is_file, user_path
from foveal.progress import log

Settings = TypeVar("Settings", bound=BaseModel)

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_WEIGHTS = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # best first
_VOCABULARIES = ("merges.txt", "vocab.json")
_SMALL_FILES = (
    _INDEX,
    ADAPTER_CONFIG,
    TRAINED_BESIDE,
    MODELOPT_CONFIG,
    "1_Pooling/config.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)


class _Processors(BaseModel):
    image_processor: dict[str, Any] | None = None
    video_processor: dict[str, Any] | None = None


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or a directory's name
    revision: str  # a commit, or a fingerprint of a directory's files
    root: Path
    repository: Repository | None = None
    base: "Checkpoint | None" = (
        None  # an adapter's base model, which supplies the files that the adapter lacks
    )
    base_is_chosen: bool = False  # whether the user overrode the base model that the adapter names
    config_section: str | None = None  # if set, this key of config.json is read as the whole config

    def layers(self) -> list["Checkpoint"]:
        """The adapter by itself and then its base, in the order in which to look for a setting."""
        return [self] if self.base is None else [replace(self, base=None), self.base]

    def file(self, name: str) -> Path | None:
        """The path of a file, or None if the checkpoint lacks it. A large file is downloaded on demand."""
        return next((each.root / name for each in (self, self.base) if each and each._has(name)), None)

    def identity(self) -> str:
        """A cache key for the compiled model. It covers the file list, as an offline copy may be partial."""
        facts = (self.revision, sorted(self._small_files), self.base and self.base.identity())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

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
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.file(name)} is not valid JSON: {error}.") from error
        if not isinstance(data, dict):
            raise ModelError(f"{self.file(name)} must hold a JSON object.")
        return dict(data[self.config_section]) if self.config_section and name == "config.json" else data

    def parse(self, kind: type[Settings], data: Mapping[str, Any], where: str) -> Settings:
        try:
            return kind.model_validate(data)
        except ValidationError as error:
            raise ModelError(f"Cannot compile {self.name}: in {where}, {explain(error)}.") from error

    def settings(self, kind: type[Settings], name: str = "config.json") -> Settings:
        return self.parse(kind, self.json(name), name)

    def processor(self, medium: Literal["image", "video"]) -> dict[str, Any]:
        """The settings of the image or video processor, from the first file that transformers would use."""
        if stated := self.own_processor(medium):
            return stated
        if medium == "video":
            return self.json("preprocessor_config.json") or self.processor("image")
        raise ModelError(f"{self.name} has no preprocessor_config.json. Copy it from the base model.")

    def own_processor(self, medium: Literal["image", "video"]) -> dict[str, Any]:
        """Like `processor`, but empty for videos if they only inherit the image processor's settings."""
        file = "video_preprocessor_config.json" if medium == "video" else "preprocessor_config.json"
        for layer in self.layers():
            both = layer.settings(_Processors, "processor_config.json")
            nested = both.video_processor if medium == "video" else both.image_processor
            if stated := nested or layer.json(file):
                return stated
        return {}

    def needs_base(self) -> bool:
        """Whether this is an adapter without base weights. Some checkpoints hold both in one directory."""
        whole = (self.root / _SINGLE).is_file() or self.file(_INDEX)
        return not whole and self.file(ADAPTER_CONFIG) is not None

    def quantisation(self) -> Quantisation | None:
        """How the base weights are quantised, if they are. A format that Foveal cannot read is refused.

        An adapter's own config only says how it was trained.
        """
        base = self.layers()[-1]
        if base._holds_only_gguf():
            raise converted(base.name, "GGUF")
        return read_quantisation(base.name, base.json("config.json"), base.json(MODELOPT_CONFIG))

    def _holds_only_gguf(self) -> bool:
        """Some GGUF repositories keep the original's config.json. Those with no tokenizer are looked into."""
        files = [path.name for path in self.root.iterdir()]
        if self.repository and not self._small_files & {_INDEX, "tokenizer_config.json"}:
            files += self.repository.files(self.revision)
        return not set(files) & set(_WEIGHTS) and any(map(is_gguf, files))

    def has_weights_at_hand(self) -> bool:
        """Whether all the base's weight files are on disk."""
        try:
            replace(self.layers()[-1], repository=None).shards()
        except ModelError:
            return False
        return True

    def lora(self) -> LoraSettings | None:
        present = self.file(ADAPTER_CONFIG)
        return self.settings(LoraSettings, ADAPTER_CONFIG) if present else None

    def adapter(self) -> Adapter | None:
        """The LoRA adapter, if there is one. This downloads its weights."""
        beside_weights = self.base is None and self.file(ADAPTER_CONFIG)
        if beside_weights and not self._first(ADAPTER_WEIGHTS):
            log.warning("%s has %s but no adapter's weights, so none is applied.", self.name, ADAPTER_CONFIG)
            return None
        if (settings := self.lora()) is None:
            return None
        if beside_weights:
            log.warning(
                "%s holds a whole model and an adapter, which is applied to it as in transformers. "
                "If the model is already merged, remove %s.",
                self.name,
                ADAPTER_CONFIG,
            )
        beside = [self.root / TRAINED_BESIDE] if self._has(TRAINED_BESIDE) else []
        return Adapter(settings, [self._required(ADAPTER_WEIGHTS, "Save the adapter again"), *beside])

    def shards(self) -> list[Path]:
        """The paths of the weight files. This downloads them."""
        if self.base is not None:
            return self.base._shards(f"It is the base of {self.name}. {BASE_ADVICE.rstrip('.')}")
        return self._shards("Save its weights as one of those files")

    def _shards(self, advice: str) -> list[Path]:
        first = self._required(_WEIGHTS, advice)
        if first.suffix != ".json":
            return [first]
        weight_map = self.json(first.name).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ModelError(f"{first} has no weight_map. Fetch it again.")
        names = sorted(set(map(str, weight_map.values())))
        return [self._required([name], f"{first.name} lists it; fetch it again") for name in names]

    def tensors_at_hand(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors, an adapter's too, in the weight files that are already on disk."""
        patterns = ("model*.safetensors", "pytorch_model*.bin", *ADAPTER_WEIGHTS)
        files = [path for layer in self.layers() for each in patterns for path in layer.root.glob(each)]
        shapes: dict[str, tuple[int, ...]] = {}
        for path in sorted(files):
            with suppress(ModelError):  # if the model needs a damaged file, compiling says so
                shapes |= {each.name.removeprefix(PEFT_PREFIX): each.shape for each in list_tensors([path])}
        with suppress(ModelError):
            if (settings := self.quantisation()) and self.has_weights_at_hand():
                shapes |= {each.name: each.shape for each in joined(list_tensors(self.shards()), settings)}
        return shapes

    def _has(self, name: str) -> bool:
        if name in _SMALL_FILES:
            return name in self._small_files
        if Path(name).name != name:
            return False
        if self.repository:
            self.repository.fetch_large(self.revision, name)
        return (self.root / name).is_file()

    def _first(self, names: Sequence[str]) -> Path | None:
        """The first of `names` that exists. Files on disk come first, as the hub may be out of reach."""
        here = (name for name in names if Path(name).name == name and (self.root / name).is_file())
        return next((self.root / name for name in chain(here, filter(self._has, names))), None)

    def _required(self, names: Sequence[str], advice: str) -> Path:
        if (path := self._first(names)) is None:
            raise ModelError(f"{self.name} has no {' or '.join(names)}. {advice}.")
        return path

    @cached_property
    def _small_files(self) -> frozenset[str]:
        if self.repository:
            self.repository.fetch_small(self.revision, _SMALL_FILES)
        return frozenset(name for name in _SMALL_FILES if (self.root / name).is_file())


def locate(
    source: str | Path,
    *,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
    base: str | os.PathLike[str] | None = None,
) -> Checkpoint:
    """Find a checkpoint, and its base model if it is an adapter. `base` overrides the one that it names."""
    checkpoint = find_alone(source, revision, token, offline)
    if checkpoint.needs_base() and (settings := checkpoint.lora()):
        chosen = None if base is None else os.fspath(base)
        return _with_base(checkpoint, settings, chosen, token, offline)
    if base is not None:
        what = "holds a whole model too" if checkpoint.file(ADAPTER_CONFIG) else f"has no {ADAPTER_CONFIG}"
        raise ModelError(f"--base is for a LoRA adapter, but {checkpoint.name} {what}. Leave --base out.")
    return checkpoint


def _with_base(
    adapter: Checkpoint, settings: LoraSettings, chosen: str | None, token: str | None, offline: bool
) -> Checkpoint:
    name = settings.base_model_name_or_path if chosen is None else chosen
    if chosen == "":
        raise ModelError("--base is empty. Give a hub id or a checkpoint directory, or leave it out.")
    if not name:
        raise ModelError(f"{adapter.name} is an adapter that names no base model. {BASE_ADVICE}")
    # A relative path in the adapter's config can start from the current directory, as in PEFT, or its own.
    places = [user_path(name), *([] if adapter.repository or chosen else [adapter.root / name])]
    directory = next(filter(is_directory, places), None)
    revision = settings.revision if not directory and name == settings.base_model_name_or_path else None
    try:
        if directory and is_file(directory / "foveal.json"):
            raise ModelError("It is a compiled folder, and an adapter is merged into a checkpoint.")
        is_path = name.startswith(("/", "~", ".")) or Path(name).is_absolute()
        if not directory and is_path and not is_file(user_path(name)):
            raise ModelError("There is no such directory on this machine.")
        base = find_alone(directory or name, revision, token, offline)
        if (base.root / ADAPTER_CONFIG).is_file():
            raise ModelError("It is an adapter too, so merge it with PEFT first.")
        base.quantisation()
    except ModelError as error:
        origin = "given by --base" if chosen else f"named by base_model_name_or_path in its {ADAPTER_CONFIG}"
        raise ModelError(
            f"The adapter {adapter.name} cannot use the base model {name}, {origin}. {error} {BASE_ADVICE}"
        ) from error
    return replace(adapter, base=base, base_is_chosen=chosen is not None)


def find_alone(source: str | Path, revision: str | None, token: str | None, offline: bool) -> Checkpoint:
    """Like `locate`, but without looking for an adapter's base model."""
    path = user_path(source)
    if is_gguf(str(source)) and not is_directory(path):
        raise converted(str(source), "GGUF")
    if is_file(path):
        raise ModelError(f"{source} is a file. Give the checkpoint's directory, or a hub id.")
    if not is_directory(path):
        repository = Repository(str(source), revision, token, offline)
        root = repository.snapshot()
        return Checkpoint(str(source), root.name, root, repository)
    if revision is not None:
        raise ModelError(f"{source} is a directory, so it has no revisions. Leave the revision out.")
    if not (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).is_file():
        if any(path.glob("*.gguf")):
            raise converted(str(source), "GGUF")
        raise ModelError(f"{source} has no config.json and no foveal.json, so it holds no model.")
    root = path.resolve()
    return Checkpoint(root.name, _fingerprint(root), root)


def _fingerprint(root: Path) -> str:
    """A hash that changes whenever a file that the compiler reads is written, added or removed."""
    digest = hashlib.sha256()
    for path in sorted(root.iterdir()):
        named = path.name in (*_SMALL_FILES, *_WEIGHTS, *_VOCABULARIES)
        if path.is_file() and (named or path.suffix in (".safetensors", ".bin", ".tiktoken")):
            stat = path.stat()
            digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()[:40]
