"""`index.json` says what an index holds, and records every setting that affects its vectors."""

import json
import secrets
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from foveal.errors import FovealError, ModelError, RequestError, explain
from foveal.manifest import Manifest, RetrievalPrompts, read_versioned
from foveal.options import Detail, Precision
from foveal.prompt.inputs import Framing, Inputs

# Format 2 adds the pages' text, and 3 pages with one vector and no codes. An index has the oldest that fits.
FORMAT = POOLED_FORMAT = 3
RECORD = "index.json"
DRAFT = ".index.json.partial"
_NEW_INDEX = "or make a new index"


def _new_id() -> str:
    return secrets.token_hex(8)


class IndexRecord(BaseModel):
    """The whole record of an index that has no vectors."""

    model_config = ConfigDict(frozen=True)

    format: int = 1
    id: str = Field(default_factory=_new_id)  # differs if the index is made anew, or gains a table
    text: bool = False  # whether it has the pages' text
    convert_model: str | None = None  # that reads its scans, if the user chose one: a hub id, or a full path

    def with_text(self, convert_model: str | None) -> Self:
        new = {} if self.text else {"format": max(self.format, 2), "id": _new_id(), "text": True}
        return self.model_copy(update={**new, "convert_model": convert_model})

    def write(self, folder: Path) -> None:
        fields = self.model_dump(exclude=None if self.text else {"text", "convert_model"})
        (folder / DRAFT).write_text(json.dumps(fields, indent=2) + "\n", encoding="ascii")
        (folder / DRAFT).replace(folder / RECORD)


class VectorRecord(IndexRecord):
    """Of an index with a retriever's vectors. New pages must be embedded with the same settings."""

    model: str  # a hub id, or a full path
    revision: str | None  # the commit, for a hub id
    base: str | None = None  # an adapter's base model, if the user chose one: a hub id or a full path
    identity: str  # a hash of the weights
    precision: Precision
    width: PositiveInt
    prompts: RetrievalPrompts
    inputs: dict[str, Any]  # the preprocessing, with its pixel limit
    position_axes: PositiveInt  # 3 is M-RoPE
    dpi: PositiveInt
    detail: Detail
    max_pixels: PositiveInt | None
    compact: bool

    @property
    def framing(self) -> Framing:
        return Framing(detail=self.detail, max_pixels=self.max_pixels)

    @property
    def is_pooled(self) -> bool:
        """Whether a page has one vector. Its codes would take five times its bytes, so it has none."""
        return self.prompts.pooled is not None

    def check_model(self, manifest: Manifest, inputs: Inputs) -> None:
        """Refuse other weights or preprocessing. Prompts may differ, since an index uses its own."""
        if manifest.identity != self.identity:
            part = "weights"
        elif self.is_pooled != bool(manifest.retrieval and manifest.retrieval.pooled):
            part = "number of vectors per page"
        elif _for_pages(inputs) != _for_pages(self._inputs(type(inputs))):
            part = "preprocessing"
        else:
            return
        raise ModelError(
            f"The index was made with {self.model}, and {manifest.source} is another model: it differs in "
            f"its {part}. Use the index's model, {_NEW_INDEX}."
        )

    def _inputs(self, kind: type[Inputs]) -> Inputs:
        try:
            return kind.model_validate(self.inputs)
        except ValidationError as error:
            raise FovealError(
                f"The index's {RECORD} is damaged: {explain(error)}. Make a new index."
            ) from error

    def check_settings(self, **asked: object) -> None:
        for name, value in asked.items():
            if value not in (None, held := getattr(self, name)):
                raise RequestError(
                    f"The index was made with {name} {held}, not {value}. Leave that out, {_NEW_INDEX}."
                )


def _for_pages(inputs: Inputs) -> dict[str, Any]:
    """The preprocessing without its video settings, which cannot affect an index."""
    return inputs.model_dump(exclude={"video"})


def read_record(folder: Path) -> IndexRecord | None:
    path = folder / RECORD
    try:
        fields = read_versioned(path, FORMAT, FovealError)
        is_only_text = isinstance(fields, dict) and fields.get("text") is True and "model" not in fields
        return (IndexRecord if is_only_text else VectorRecord).model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise FovealError(
            f"{path} is not the record of an index, or is damaged: {explain(error)}. "
            f"Check the path, {_NEW_INDEX}."
        ) from error
