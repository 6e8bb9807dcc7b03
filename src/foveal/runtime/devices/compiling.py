"""An accelerator compiles each graph once. What it makes is kept under FOVEAL_HOME."""

import hashlib
import json
import shutil
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

from foveal.errors import writing
from foveal.home import DEVICES, compiling, home
from foveal.manifest import MANIFEST, checksum
from foveal.progress import log
from foveal.runtime.devices.cpu import InMainMemory
from foveal.runtime.devices.trial import FAR, difference

_RECORD = "trial.json"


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
                (directory / _RECORD).write_text(json.dumps([found, _checksums(directory)]))
            if not found < FAR:
                log.warning(
                    "On %s, %s differs from the CPU by %.0f%% on a trial input, so its answers may be wrong. "
                    "Check them with foveal verify, or export with other buckets or another precision.",
                    *(self.name, graph.name, 100 * found),
                )
        return session


def _checksums(directory: Path) -> dict[str, str]:
    return {path.name: checksum(path) for path in directory.iterdir() if path.name != _RECORD}


def _recorded_difference(directory: Path) -> float | None:
    """None unless the files are still those that were tried. The runtimes load damaged ones unawares."""
    try:
        found, checksums = json.loads((directory / _RECORD).read_bytes())
        return float(found) if checksums == _checksums(directory) else None
    except (OSError, ValueError, TypeError):
        return None
