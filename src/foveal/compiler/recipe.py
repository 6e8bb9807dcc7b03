"""The options with which a folder is compiled."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from foveal.buckets import Buckets
from foveal.errors import ModelError
from foveal.families.family import Blueprint
from foveal.manifest import Manifest
from foveal.options import Form, Precision, Target
from foveal.placement import ON_CPU, Place, Placement, usual

if TYPE_CHECKING:
    from foveal.checkpoint.quantised.settings import Quantisation
    from foveal.checkpoint.source import Checkpoint

_STATIC_STEP = 64  # a static graph pads a product to a multiple of this, and calibration does not


def has_prefill_strategy(manifest: Manifest) -> bool:
    return bool(manifest.decoder.drops)


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    target: Target = "cpu"
    placement: Placement = ON_CPU  # where it runs unless the user says otherwise
    buckets: Buckets | None = None  # for the static target
    hico: bool | None = None  # turns the family's prefill strategy on or off; None follows the checkpoint
    text_only: bool = False
    calibrate: bool = False

    @classmethod
    def exact(cls, manifest: Manifest) -> "Recipe":
        """For the same model as a folder's, in f32 on the CPU."""
        return cls("f32", hico=has_prefill_strategy(manifest))

    def applied_to(self, blueprint: Blueprint) -> Blueprint:
        """The model with the user's choices. Whatever it cannot do is refused."""
        if self.text_only:
            blueprint = blueprint.decoder_alone()
        if self.hico and self.text_only:
            raise ModelError("A text-only model has no visual tokens to compress. Leave --hico out.")
        if self.hico and not blueprint.optional_prefill:
            raise ModelError("HiCo compresses the visual tokens of VideoChat-Flash alone. Leave --hico out.")
        if self.hico is not None:
            blueprint = replace(blueprint, prefill=blueprint.optional_prefill if self.hico else None)
        if blueprint.prefill:
            blueprint.prefill.check(blueprint.decoder, "static" if self.buckets else self.target)
        if self.calibrate:
            self._check_calibration(blueprint)
        return blueprint

    def quantisation_of(self, checkpoint: "Checkpoint") -> "Quantisation | None":
        """How the checkpoint is quantised. Whatever this recipe cannot do with that is refused."""
        stated = checkpoint.quantisation()
        keeps_all = stated and stated.schemes and not any(each.obstacle for each in stated.schemes)
        if self.calibrate and keeps_all and not checkpoint.lora():
            raise ModelError(
                f"{checkpoint.name} keeps its own 4-bit weights, so there is no rounding to calibrate. "
                "Leave --calibrate out."
            )
        return stated

    def _check_calibration(self, blueprint: Blueprint) -> None:
        config = blueprint.decoder
        widths = (config.width, config.mlp_width, config.heads * config.head_size)
        if blueprint.retrieval:
            reason = "A retriever writes no text to calibrate on"
        elif config.experts:
            reason = "Each expert of a mixture would get too few of the samples' tokens to calibrate on"
        elif config.must_stay_whole:
            reason = f"Calibration runs each layer alone, and in this decoder {config.must_stay_whole}"
        elif self.buckets and any(each % _STATIC_STEP for each in widths):
            reason = (
                f"With fixed shapes, calibration needs layers whose widths are multiples of {_STATIC_STEP}"
            )
        else:
            return
        raise ModelError(f"{reason}. Leave --calibrate out.")

    def prefill_label(self, read: Callable[[], Blueprint]) -> str:
        """A part of a cached folder's name. It is empty if the checkpoint would choose the same strategy."""
        if self.hico is None:
            return ""
        blueprint = read()
        return "" if self.applied_to(blueprint).prefill == blueprint.prefill else f"hico-{self.hico}-"

    @property
    def forms(self) -> list[Form]:
        """The graph form of each decoder stage, and then that of the vision encoder."""
        devices = self.placement.devices
        return ["static" if self.buckets else "cuda" if each == "cuda" else "cpu" for each in devices]

    @property
    def plain(self) -> bool:
        """Whether the whole model is on the target's default device, in one stage."""
        return self.placement.devices == usual(self.target).devices

    def general(self) -> "Recipe":
        """The recipe for the same graphs, without naming a particular GPU or accelerator."""
        *stages, tower = (Place("cuda" if form == "cuda" else "cpu") for form in self.forms)
        return replace(self, placement=Placement(tuple(stages), tower))

    @property
    def layout(self) -> str:
        """A short name for the stages and their forms."""
        return "" if self.plain else hashlib.sha256(repr(self.forms).encode()).hexdigest()[:8] + "-"
