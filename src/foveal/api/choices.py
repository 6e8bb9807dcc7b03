"""Reconciles what a user chose with what a target needs, or with what a folder is."""

from dataclasses import replace
from pathlib import Path

from foveal.api.settings import LoadSettings
from foveal.buckets import Buckets
from foveal.compiler.recipe import Recipe
from foveal.errors import ModelError, RequestError
from foveal.manifest import Manifest
from foveal.options import Target
from foveal.placement import Placement, PlacementOptions, usual
from foveal.runtime.devices import BACKENDS
from foveal.runtime.devices.backend import Backend


def recipe_for(
    settings: LoadSettings,
    target: Target | None = None,
    *,
    text_only: bool = False,
    buckets: Buckets | None = None,
) -> Recipe:
    requested = settings.placement
    placement, target = requested.settled(usual(target or "cpu")), target or requested.target()
    placement.check(target)
    if target != "static" and buckets and (given := buckets.model_fields_set):
        raise RequestError(
            f"--{min(given).replace('_', '-')} applies only to an export with fixed shapes. Add --target "
            "static."
        )
    precision = settings.precision or BACKENDS[placement.devices[0]].default_precision
    if settings.calibrate and precision not in ("int8", "int4"):
        raise RequestError(
            f"--calibrate improves the rounding to int4 or int8, but the precision is {precision}. "
            "Add --precision int4, or leave --calibrate out."
        )
    fixed = (buckets or Buckets()) if target == "static" else None
    return Recipe(precision, target, placement, fixed, settings.hico, text_only, bool(settings.calibrate))


def placed_folder(folder: Path, manifest: Manifest, requested: PlacementOptions) -> Placement:
    held = manifest.default_placement
    if requested.stages not in (None, len(held.stages)):
        raise ModelError(
            f"{folder} was compiled with --stages {len(held.stages)}, not {requested.stages}. "
            "Use the number of stages and devices that it was compiled with, or export its checkpoint again."
        )
    movable = manifest.buckets and requested.places  # so the tower goes along with the first stage
    placement = requested.settled(replace(held, tower=held.stages[0]) if movable else held)
    if manifest.buckets:
        placement.check(manifest.target)
    elif placement.devices != held.devices:
        cure = " with --target static" if requested.target() == "static" else ""
        raise ModelError(
            f"{folder} was compiled for device {held}, not {placement}. "
            f"Leave the device out, or export its checkpoint again{cure}."
        )
    return placement


def started(placement: Placement, threads: int | None) -> list[Backend]:
    """Start a backend for each stage, and then one for the vision encoder."""
    places = [*placement.stages, placement.tower]
    backends = {place: BACKENDS[place.device](threads, place.unit) for place in dict.fromkeys(places)}
    return [backends[place] for place in places]


def check_choices(folder: Path, manifest: Manifest, settings: LoadSettings) -> None:
    """Refuse settings that a folder was not compiled with."""
    if settings.base is not None:
        raise ModelError(f"--base is for a LoRA adapter, but {folder} is already compiled. Leave --base out.")
    for name, asked, held in (
        ("precision", settings.precision, manifest.precision),
        ("hico", settings.hico, bool(manifest.decoder.drops)),
        ("calibrate", settings.calibrate, manifest.calibrated),
        ("revision", settings.revision, manifest.revision),
    ):
        if asked not in (None, held):
            raise ModelError(
                f"{folder} was compiled for {name} {held}, not {asked}. "
                f"Leave the {name} out, or export its checkpoint again."
            )
