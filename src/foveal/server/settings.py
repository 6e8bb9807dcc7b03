"""What a server allows."""

from pathlib import Path
from typing import Annotated

from pydantic import (
    ConfigDict,
    DirectoryPath,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from foveal.options import SERVER_DEFAULTS
from foveal.paths import user_path
from foveal.prompt.inputs import Framing


class Settings(Framing):
    """Its media settings are a request's defaults. A request cannot raise max_pixels or max_frames."""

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

    @field_validator("allowed_local_media_path", mode="before")
    @classmethod
    def _without_links(cls, path: object) -> object:
        return user_path(path).resolve() if path and isinstance(path, str | Path) else path or None

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb << 20
