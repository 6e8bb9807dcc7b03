"""Checkpoints are compiled on first use, and kept under FOVEAL_HOME."""

import re
from functools import partial
from pathlib import Path

from foveal.checkpoint.source import Checkpoint
from foveal.compiler.inventory import origin_of
from foveal.compiler.recipe import Recipe
from foveal.compiler.staging import discard
from foveal.families.registry import family_of
from foveal.home import MODELS, home, locked
from foveal.manifest import EDITION, is_folder
from foveal.progress import log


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

    say_why = partial(log.info, "Waiting for another process to compile %s", checkpoint.name)
    with locked(home() / "locks" / series, when_busy=say_why):
        if not is_folder(folder):
            compile_folder(checkpoint, folder, recipe)
            for outdated in set(folder.parent.glob(f"{series}*")) - {folder}:
                discard(outdated)
    return folder
