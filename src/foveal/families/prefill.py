"""How a family tells the compiler that it reads a prompt in a way of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foveal.architecture import DecoderConfig, DecoderNames
from foveal.options import Target

if TYPE_CHECKING:
    from foveal.graph.builder import Graph


@dataclass(frozen=True)
class ExtraGraph:
    file: str
    layer: int  # it runs on the device that has this layer of the decoder
    build: "Callable[[Graph], None]"


class PrefillStrategy(ABC):
    """Without one, every token of a prompt passes through every layer."""

    @abstractmethod
    def check(self, config: DecoderConfig, target: Target) -> None:
        """Raise ModelError if it cannot work with this decoder or for this target."""

    @abstractmethod
    def declaration(self) -> dict[str, Any]:
        """The fields of the manifest's `decoder` that tell the runtime what to do."""

    @abstractmethod
    def graphs(self, config: DecoderConfig, names: DecoderNames) -> Iterator[ExtraGraph]:
        """The graphs that the strategy needs besides the decoder's own."""
