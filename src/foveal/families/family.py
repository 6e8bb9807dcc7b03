"""What a family gives to the compiler and to the runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.manifest import DecoderShape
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

    def manifest_fields(self) -> dict[str, Any]:
        """`decoder` and `inputs`, as the manifest holds them."""
        return {
            "decoder": DecoderShape.model_validate(self.decoder, from_attributes=True).model_dump(),
            "inputs": None if self.inputs is None else self.inputs.model_dump(mode="json"),
        }


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # values of model_type in config.json
    read: "Callable[[Checkpoint], Blueprint]"
    inputs: type[Inputs] | None = None
