"""Which device holds each part of a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import cast

from foveal.errors import RequestError
from foveal.options import Device, Target

Places = str | Sequence[str]  # one for all stages, or one for each; a string lists them with commas

_SPELLING = re.compile(r"cpu|qnn|cuda(:\d{1,3})?|openvino(:(CPU|GPU|NPU)(\.\d{1,3})?)?", re.ASCII)
_RUNS_ON: dict[Target, tuple[Device, ...]] = {  # the first is the default
    "cpu": ("cpu",),
    "cuda": ("cuda", "cpu"),
    "static": ("cpu", "qnn", "openvino"),
    "genai": ("cpu",),
}


@dataclass(frozen=True)
class Place:
    device: Device
    unit: str = ""  # a GPU's number, or OpenVINO's name for its hardware

    def __str__(self) -> str:
        return f"{self.device}:{self.unit}" if self.unit else self.device

    @classmethod
    def parse(cls, text: object, option: str) -> "Place":
        if not isinstance(text, str) or not _SPELLING.fullmatch(text.strip()):
            raise RequestError(
                f"Wrong option: {option} is {text!r:.40}, but the devices are cpu, cuda, qnn and openvino. "
                "To choose among several, write it as in cuda:1 or openvino:NPU."
            )
        device, _, unit = text.strip().partition(":")
        return cls(cast(Device, device), unit)


@dataclass(frozen=True)
class PlacementOptions:
    """The devices that the user asked for. The folder or the target decides whatever is left out."""

    places: tuple[Place, ...] = ()
    tower: Place | None = None
    stages: int | None = None

    @classmethod
    def parse(cls, device: Places | None, tower_device: str | None, stages: int | None) -> "PlacementOptions":
        listed = device.split(",") if isinstance(device, str) else device
        if listed is not None and not (listed and isinstance(listed, Sequence)):
            listed = [repr(device)]
        places = tuple(Place.parse(each, "device") for each in listed or ())
        if stages is not None and (type(stages) is not int or not 0 < stages <= 1024):
            raise RequestError(f"Wrong option: stages is {stages!r:.40}, but it must be from 1 to 1024.")
        if len(places) > 1 and stages not in (None, len(places)):
            raise RequestError(
                f"There are {stages} stages and {len(places)} devices. Give one device, or one for each."
            )
        tower = None if tower_device is None else Place.parse(tower_device, "tower_device")
        return cls(places, tower, len(places) if len(places) > 1 else stages)

    def target(self) -> Target:
        """The export target that these devices need."""
        devices = {place.device for place in (*self.places, self.tower) if place}
        return "static" if devices & {"qnn", "openvino"} else "cuda" if "cuda" in devices else "cpu"

    def settled(self, default: "Placement") -> "Placement":
        """Fill in the gaps from `default`. Each stage on "cuda" with no number gets the next free GPU."""
        places = list(self.places or default.stages)
        places *= (self.stages or len(default.stages)) // len(places)
        taken = {each.unit for each in places if each.device == "cuda"}
        free = (Place("cuda", str(number)) for number in count() if str(number) not in taken)
        places = [next(free) if each == Place("cuda") else each for each in places]
        apart = default.tower != default.stages[0]
        tower = self.tower or (default.tower if apart else places[0])
        return Placement(tuple(places), Place("cuda", "0") if tower == Place("cuda") else tower)


@dataclass(frozen=True)
class Placement:
    stages: tuple[Place, ...]
    tower: Place

    @property
    def devices(self) -> tuple[Device, ...]:
        """The device of each decoder stage, and then that of the vision encoder."""
        return tuple(place.device for place in (*self.stages, self.tower))

    def __str__(self) -> str:
        tower = "" if self.tower == self.stages[0] else f" with the vision encoder on {self.tower}"
        return ",".join(map(str, self.stages)) + tower

    def check(self, target: Target) -> None:
        if target == "cuda" and "cuda" not in self.devices:
            raise RequestError(
                "The cuda target needs at least one part of the model on a GPU. Leave --target or --device "
                "out."
            )
        if unfit := [device for device in self.devices if device not in _RUNS_ON[target]]:
            needed = "cuda" if unfit[0] == "cuda" else "static"
            raise RequestError(
                f"The {target} target does not run on {unfit[0]}, which needs an export with --target "
                f"{needed}. One model cannot be on both cuda and qnn or openvino."
            )


ON_CPU = Placement((Place("cpu"),), Place("cpu"))


def usual(target: Target) -> Placement:
    """The default placement for a target: the whole model on its first device."""
    place = Place(_RUNS_ON[target][0])
    return Placement((place,), place)
