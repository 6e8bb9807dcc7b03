"""Checkpoints are compiled on first use, and kept under FOVEAL_HOME."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.checkpoint.source import Checkpoint
from foveal.compiler.inventory import origin_of
from foveal.compiler.recipe import Recipe
from foveal.compiler.staging import discard
from foveal.errors import FovealError, ModelError
from foveal.families.registry import family_of
from foveal.home import MODELS, compiling, home
from foveal.manifest import EDITION, MANIFEST, damaged_files, describe_damage, read_manifest
from foveal.paths import is_directory
from foveal.progress import log

if TYPE_CHECKING:
    from foveal.compiler.folder import Calibrator


def compiled(checkpoint: Checkpoint, recipe: Recipe, calibrator: "Calibrator | None" = None) -> Path:
    recipe = recipe.general()
    name = re.sub(r"[^\w.-]", "--", checkpoint.name, flags=re.ASCII)[-100:]
    variant = recipe.prefill_label(lambda: family_of(checkpoint).read(checkpoint))
    if checkpoint.base and checkpoint.base_is_chosen:  # so that one base's folder does not replace another's
        variant += f"base{origin_of(checkpoint.base.root)}-"
    if recipe.calibrate:
        variant += "calibrated-"
    series = (
        f"{name}-{origin_of(checkpoint.root)}-{variant}{recipe.layout}{recipe.precision}-{recipe.target}-"
    )
    folder = home() / MODELS / f"{series}{EDITION}-{checkpoint.identity()}"
    if _why_unusable(folder) is None:
        return folder

    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    with compiling(series, checkpoint.name):
        if (fault := _why_unusable(folder)) is None:  # another process compiled it meanwhile
            return folder
        if is_directory(folder):
            log.warning("%s %s will be compiled again.", fault, checkpoint.name)
            discard(folder)
        compile_folder(checkpoint, folder, recipe, calibrator)
        for outdated in set(folder.parent.glob(f"{series}*")) - {folder}:
            with suppress(FovealError):  # Windows cannot delete a folder that another process has loaded
                discard(outdated)
    return folder


def _why_unusable(folder: Path) -> str | None:
    """Why the folder cannot be used, if it cannot."""
    try:
        manifest = read_manifest(folder)
    except ModelError:
        return f"{folder / MANIFEST} is missing or damaged."
    try:
        faults = damaged_files(folder, manifest)
    except (ModelError, OSError) as error:  # a file cannot be read, or another process is replacing it
        return str(error)
    return describe_damage(folder, faults) if faults else None
