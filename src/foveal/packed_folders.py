"""Where FOVEAL_HOME keeps each model folder's packed weights. They can always be made again."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from foveal.home import home, name_for

_PACKED = "packed"
_SOURCE = "source"  # a file that holds the path of the model folder


def packed_folder(folder: Path) -> Path:
    return home() / _PACKED / name_for(folder)


def make_packed_folder(folder: Path) -> None:
    (place := packed_folder(folder)).mkdir(parents=True, exist_ok=True)
    (place / _SOURCE).write_bytes(os.fsencode(folder.resolve()))


def discard_orphans(*, and_the_rest: bool = False) -> None:
    """Delete the packed weights of model folders that no longer exist."""
    for record in (home() / _PACKED).glob(f"{'[0-9a-f]' * 32}/{_SOURCE}"):
        with suppress(OSError):  # another process is removing it, or on Windows has it mapped
            source = record.read_bytes()  # empty while it is being written
            if and_the_rest or (source and not Path(os.fsdecode(source)).is_dir()):
                for file in record.parent.glob("*.bin"):  # first, so that the record outlasts a failure
                    file.unlink()
                shutil.rmtree(record.parent)
