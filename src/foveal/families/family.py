"""What a family gives to the compiler and to the runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.prompt.inputs import Inputs

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph


@dataclass(frozen=True)
class Blueprint:
    """One checkpoint's model, read from its settings alone."""

    decoder: DecoderConfig
    names: DecoderNames
    inputs: Inputs | None = None
    build_vision: "Callable[[Graph], None] | None" = None


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # values of model_type in config.json
    read: "Callable[[Checkpoint], Blueprint]"
    inputs: type[Inputs] | None = None
