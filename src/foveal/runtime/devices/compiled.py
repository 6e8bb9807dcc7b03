"""An accelerator compiles each graph once. What it makes is kept under FOVEAL_HOME."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from foveal.errors import writing
from foveal.home import home, locked
from foveal.manifest import MANIFEST
from foveal.progress import log


@contextmanager
def compiled_forms(graph: Path, compiler: str) -> Iterator[Path]:
    """A directory for this graph and this compiler, which no other process uses during the block."""
    content = hashlib.sha256(graph.with_name(MANIFEST).read_bytes())  # it has every file's checksum
    name = f"{compiler}-{content.hexdigest()[:24]}"
    directory = home() / "devices" / name / graph.stem
    say_why = partial(log.info, "Waiting for another process to compile %s", graph.name)
    with locked(home() / "locks" / f"{name}-{graph.stem}", when_busy=say_why):
        with writing(directory):
            directory.mkdir(parents=True, exist_ok=True)
        if not any(directory.iterdir()):
            log.info("Compiling %s for %s", graph.name, compiler)
        yield directory
