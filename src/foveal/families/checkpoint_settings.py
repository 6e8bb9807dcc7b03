"""The base of the classes that describe a checkpoint's JSON files."""

from pydantic import BaseModel, ConfigDict


class CheckpointSettings(BaseModel):
    """Loading a folder imports its family but reads no checkpoint, so a validator is built on first use."""

    model_config = ConfigDict(defer_build=True)
