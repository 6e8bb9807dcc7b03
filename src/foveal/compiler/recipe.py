"""What a user chose of a folder."""

import hashlib
from dataclasses import dataclass, replace

from foveal.buckets import Buckets
from foveal.options import Form, Precision, Target
from foveal.placement import ON_CPU, Place, Placement, usual


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    target: Target = "cpu"
    placement: Placement = ON_CPU  # where it runs unless the user says otherwise
    buckets: Buckets | None = None  # for the static target
    hico: bool | None = None
    text_only: bool = False

    @property
    def forms(self) -> list[Form]:
        """Of each stage, and then of the tower."""
        devices = self.placement.devices
        return ["static" if self.buckets else "cuda" if each == "cuda" else "cpu" for each in devices]

    @property
    def plain(self) -> bool:
        """One stage, with the tower beside it, on the target's own device."""
        return self.placement.devices == usual(self.target).devices

    def general(self) -> "Recipe":
        """The same graphs, tied to no particular unit or accelerator."""
        *stages, tower = (Place("cuda" if form == "cuda" else "cpu") for form in self.forms)
        return replace(self, placement=Placement(tuple(stages), tower))

    @property
    def layout(self) -> str:
        """A short name for the stages and their forms."""
        return "" if self.plain else hashlib.sha256(repr(self.forms).encode()).hexdigest()[:8] + "-"
