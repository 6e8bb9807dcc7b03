"""Checkpoints are compiled on first use, and kept under FOVEAL_HOME."""

import re
from pathlib import Path

from foveal.checkpoint.source import Checkpoint
from foveal.compiler.inventory import origin_of
from foveal.compiler.recipe import Recipe
from foveal.compiler.staging import discard
from foveal.families.registry import family_of
from foveal.home import MODELS, compiling, home
from foveal.manifest import EDITION, is_folder


def compiled(checkpoint: Checkpoint, recipe: Recipe) -> Path:
    recipe = recipe.general()
    name = re.sub(r"[^\w.-]", "--", checkpoint.name, flags=re.ASCII)[-100:]
    variant, hico = "", recipe.hico
    if hico is not None:
        blueprint = family_of(checkpoint).read(checkpoint)
        variant = "" if blueprint.chosen(hico=hico).decoder == blueprint.decoder else f"hico-{hico}-"
    series = (
        f"{name}-{origin_of(checkpoint.root)}-{variant}{recipe.layout}{recipe.precision}-{recipe.target}-"
    )
    folder = home() / MODELS / f"{series}{EDITION}-{checkpoint.identity()}"
    if is_folder(folder):
        return folder

    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    with compiling(series, checkpoint.name):
        if not is_folder(folder):
            compile_folder(checkpoint, folder, recipe)
            for outdated in set(folder.parent.glob(f"{series}*")) - {folder}:
                discard(outdated)
    return folder
