"""The settings for loading a model, exporting one, converting documents and filling an index."""

import os
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, SkipValidation, StrictBool

from foveal.errors import RequestError
from foveal.media.paging import Paging
from foveal.options import (
    DEFAULT_CACHE_MB,
    DEFAULT_MAX_BATCH,
    DEFAULT_MODEL,
    Detail,
    OutputFormat,
    Precision,
    Target,
)
from foveal.placement import PlacementOptions, Places


class LoadSettings(BaseModel):
    """The arguments of `foveal.load`. Those that skip validation are checked where they are used."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: SkipValidation[str | os.PathLike[str]] = DEFAULT_MODEL
    precision: Precision | None = None
    device: SkipValidation[Places | None] = None
    tower_device: SkipValidation[str | None] = None
    stages: SkipValidation[int | None] = None
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    max_batch: Annotated[int, Field(gt=0, le=1024)] = DEFAULT_MAX_BATCH
    cache_mb: Annotated[int, Field(ge=0)] = DEFAULT_CACHE_MB
    context: SkipValidation[int | None] = None
    hico: StrictBool | None = None
    calibrate: StrictBool | None = None
    prompt_lookup: StrictBool | None = None
    base: SkipValidation[str | os.PathLike[str] | None] = None
    revision: SkipValidation[str | None] = None
    token: SkipValidation[str | None] = Field(None, repr=False)
    offline: SkipValidation[bool] = False

    @property
    def placement(self) -> PlacementOptions:
        return PlacementOptions.parse(self.device, self.tower_device, self.stages)

    def usable_context(self, longest: int) -> int:
        """The context to run with, for a model that allows `longest` tokens."""
        if self.context is not None and (type(self.context) is not int or not 0 < self.context <= longest):
            raise RequestError(
                f"Wrong option: context is {self.context!r:.40}, but for this model it must be from 1 to "
                f"{longest:,}."
            )
        return self.context or longest


class ExportSettings(LoadSettings):
    target: Target | None = None
    text_only: StrictBool = False


class ConvertSettings(Paging):
    model_config = ConfigDict(frozen=True, extra="forbid")

    to: OutputFormat
    detail: Detail = "full"
    max_pixels: PositiveInt | None = None


class IndexSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    compact: StrictBool | None
    detail: Detail | None
    max_pixels: PositiveInt | None
