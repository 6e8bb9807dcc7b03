"""What a server allows."""

from pathlib import Path
from typing import Annotated

from pydantic import (
    BaseModel,
    ConfigDict,
    DirectoryPath,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from foveal.options import SERVER_DEFAULTS, Detail
from foveal.paths import user_path


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    api_key: Annotated[str, Field(min_length=1)] | None = None
    served_model_name: str | None = None
    allowed_media_domains: tuple[
        Annotated[str, Field(pattern=r"^([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?$")], ...
    ] = ()
    allowed_local_media_path: DirectoryPath | None = None
    allowed_origins: tuple[str, ...] = ()
    max_queue: NonNegativeInt = SERVER_DEFAULTS["max_queue"]
    max_body_mb: PositiveInt = SERVER_DEFAULTS["max_body_mb"]
    max_media: NonNegativeInt = SERVER_DEFAULTS["max_media"]
    max_input_pixels: PositiveInt = SERVER_DEFAULTS["max_input_pixels"]
    fetch_timeout: PositiveFloat = SERVER_DEFAULTS["fetch_timeout"]
    # Defaults for a request. It can lower the last two, and not raise them.
    detail: Detail = "full"
    fps: Annotated[float, Field(ge=1e-6, le=1000)] | None = None
    max_pixels: PositiveInt | None = None
    max_frames: PositiveInt | None = None

    @field_validator("allowed_local_media_path", mode="before")
    @classmethod
    def _without_links(cls, path: object) -> object:
        return user_path(path).resolve() if path and isinstance(path, str | Path) else path or None

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb << 20
