"""An accelerator compiles each graph once. What it makes is kept under FOVEAL_HOME."""

import hashlib
import json
import shutil
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

from foveal.checksums import changed_files, hash_file, remember
from foveal.errors import ModelError, writing
from foveal.home import DEVICES, compiling, home
from foveal.manifest import MANIFEST
from foveal.progress import log
from foveal.runtime.devices.cpu import InMainMemory
from foveal.runtime.devices.trial import FAR, difference

_RECORD = "trial.json"
_RECORD_FORMAT = 2  # what an earlier Foveal compiled may come from damaged weights, as it did not check them


class Compiling(InMainMemory):
    compiler: str  # its version and the hardware: all that shapes its output, besides the graph

    @abstractmethod
    def compile(self, graph: Path, directory: Path) -> None: ...

    @abstractmethod
    def open_compiled(self, directory: Path) -> Any: ...

    def open(self, graph: Path, *, busy: bool = False) -> Any:
        content = graph.with_name(MANIFEST).read_bytes()  # it has every file's checksum
        name = f"{self.name}-{hashlib.sha256(self.compiler.encode() + content).hexdigest()[:24]}"
        directory = home() / DEVICES / name / graph.stem
        with compiling(f"{name}-{graph.stem}", graph.name), writing(directory):
            if (found := _recorded_difference(directory)) is None:
                log.info("Compiling %s for %s", graph.name, self.name)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(parents=True)
                self.compile(graph, directory)
            if not (label := directory.with_name(MANIFEST)).is_file():  # for `foveal list`
                label.write_bytes(content)
            session = self.open_compiled(directory)
            if found is None:
                found = difference(graph, self.threads, partial(self.call, session))
                _record(directory, found)
            if not found < FAR:
                log.warning(
                    "On %s, %s differs from the CPU by %.0f%% on a trial input, so its answers may be wrong. "
                    "Check them with foveal verify, or export with other buckets or another precision.",
                    *(self.name, graph.name, 100 * found),
                )
        return session


def _record(directory: Path, found: float) -> None:
    hashed = {path.name: hash_file(path) for path in directory.iterdir()}
    checksums = {name: each.checksum for name, each in hashed.items()}
    (directory / _RECORD).write_text(json.dumps([found, checksums, _RECORD_FORMAT]))
    remember(directory, hashed)


def _recorded_difference(directory: Path) -> float | None:
    """None unless the files are still those that were tried. The runtimes load damaged ones unawares."""
    try:
        found, checksums, record_format = json.loads((directory / _RECORD).read_bytes())
        if changed := changed_files(directory, dict(checksums)):
            log.warning("%s is damaged, so it will be compiled again.", directory / changed[0])
        return float(found) if record_format == _RECORD_FORMAT and not changed else None
    except (OSError, ValueError, TypeError, ModelError):
        return None
