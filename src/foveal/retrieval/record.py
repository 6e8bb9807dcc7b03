"""`index.json` records every setting that affects an index's vectors. New pages must use the same ones."""

import json
import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from foveal.errors import FovealError, ModelError, RequestError, explain
from foveal.manifest import Manifest, RetrievalPrompts, read_versioned
from foveal.options import Detail, Precision
from foveal.prompt.inputs import Framing, Inputs

FORMAT = 1
RECORD = "index.json"
DRAFT = ".index.json.partial"
_NEW_INDEX = "or make a new index"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    id: str = Field(default_factory=lambda: secrets.token_hex(8))  # differs if the index is made anew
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

    def check_model(self, manifest: Manifest, inputs: Inputs) -> None:
        """Refuse other weights or preprocessing. Prompts may differ, since an index uses its own."""
        if manifest.identity != self.identity:
            part = "weights"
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

    def write(self, folder: Path) -> None:
        (folder / DRAFT).write_text(json.dumps(self.model_dump(), indent=2) + "\n", encoding="ascii")
        (folder / DRAFT).replace(folder / RECORD)


def _for_pages(inputs: Inputs) -> dict[str, Any]:
    """The preprocessing without its video settings, which cannot affect an index."""
    return inputs.model_dump(exclude={"video"})


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    try:
        return Record.model_validate(read_versioned(path, FORMAT, FovealError))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise FovealError(
            f"{path} is not the record of an index, or is damaged: {explain(error)}. "
            f"Check the path, {_NEW_INDEX}."
        ) from error
