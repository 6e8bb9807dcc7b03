"""What a family gives to the compiler and to the runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from foveal.architecture import DecoderConfig, DecoderNames, Naming, TowerConfig
from foveal.manifest import DecoderShape, TowerShape
from foveal.prompt.inputs import Inputs

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint
    from foveal.graph.builder import Graph


@dataclass(frozen=True)
class Vision:
    inputs: Inputs
    tower: TowerConfig
    build: "Callable[[Graph], None]"


@dataclass(frozen=True, kw_only=True)
class ReferenceForm:
    """What `verify` must tell transformers of a checkpoint that it cannot read as it is."""

    config: Mapping[str, Any] | None = None  # in place of config.json
    renames: Mapping[str, str] = field(default_factory=dict)  # of tensors, by regular expression
    own_parts: bool = False  # the template takes media only in the form that `Inputs.part` gives


@dataclass(frozen=True)
class Blueprint:
    """One checkpoint's model, read from its settings alone."""

    decoder: DecoderConfig
    names: DecoderNames
    vision: Vision | None = None
    naming: Naming = field(default_factory=Naming)
    reference: ReferenceForm = field(default_factory=ReferenceForm)

    def manifest_fields(self) -> dict[str, Any]:
        """`decoder`, `tower` and `inputs`, as the manifest holds them."""
        vision = self.vision
        return {
            "decoder": DecoderShape.model_validate(self.decoder, from_attributes=True).model_dump(),
            "tower": vision and TowerShape.model_validate(vision.tower, from_attributes=True).model_dump(),
            "inputs": vision and vision.inputs.model_dump(mode="json"),
        }


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # values of model_type in config.json
    read: "Callable[[Checkpoint], Blueprint]"
    inputs: type[Inputs] | None = None
