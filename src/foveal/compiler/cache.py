"""Checkpoints are compiled on first use, and kept under FOVEAL_HOME."""

import hashlib
import os
import re
import shutil
from functools import partial
from pathlib import Path

from foveal.checkpoint.source import Checkpoint
from foveal.compiler.recipe import Recipe
from foveal.families.registry import family_of
from foveal.home import home, locked
from foveal.manifest import EDITION, is_folder
from foveal.progress import log


def compiled(checkpoint: Checkpoint, recipe: Recipe) -> Path:
    recipe = recipe.general()
    name = re.sub(r"[^\w.-]", "--", checkpoint.name, flags=re.ASCII)[-100:]
    origin = hashlib.sha256(os.fsencode(checkpoint.root)).hexdigest()[:8]  # a directory, or a hub commit
    variant, hico = "", recipe.hico
    if hico is not None:
        blueprint = family_of(checkpoint).read(checkpoint)
        variant = "" if blueprint.chosen(hico=hico).decoder == blueprint.decoder else f"hico-{hico}-"
    series = f"{name}-{origin}-{variant}{recipe.layout}{recipe.precision}-{recipe.target}-"
    folder = home() / "models" / f"{series}{EDITION}-{checkpoint.identity()}"
    if is_folder(folder):
        return folder

    from foveal.compiler.folder import compile_folder  # the graph libraries take a second to import

    say_why = partial(log.info, "Waiting for another process to compile %s", checkpoint.name)
    with locked(home() / "locks" / series, when_busy=say_why):
        if not is_folder(folder):
            compile_folder(checkpoint, folder, recipe)
            for outdated in set(folder.parent.glob(f"{series}*")) - {folder}:
                shutil.rmtree(outdated, ignore_errors=True)
    return folder
