"""An accelerator compiles each graph once. What it makes is kept under FOVEAL_HOME."""

import hashlib
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

from foveal.errors import ModelError, writing
from foveal.home import home, locked
from foveal.manifest import MANIFEST
from foveal.progress import log
from foveal.runtime.devices.cpu import InMainMemory
from foveal.runtime.devices.trial import FAR, difference


class Compiling(InMainMemory):
    compiler: str  # its version and the hardware: all that shapes its output, besides the graph

    @abstractmethod
    def compile(self, graph: Path, directory: Path) -> None: ...

    @abstractmethod
    def open_compiled(self, directory: Path) -> Any: ...

    def open(self, graph: Path, *, busy: bool = False) -> Any:
        content = graph.with_name(MANIFEST).read_bytes()  # it has every file's checksum
        name = f"{self.name}-{hashlib.sha256(self.compiler.encode() + content).hexdigest()[:24]}"
        directory = home() / "devices" / name / graph.stem
        tried = directory / "difference"  # written last
        say_why = partial(log.info, "Waiting for another process to compile %s", graph.name)
        with locked(home() / "locks" / f"{name}-{graph.stem}", when_busy=say_why), writing(directory):
            if fresh := not (tried.is_file() and tried.stat().st_size):
                log.info("Compiling %s for %s", graph.name, self.name)
                directory.mkdir(parents=True, exist_ok=True)
                for unfinished in directory.iterdir():
                    unfinished.unlink()
                self.compile(graph, directory)
            try:
                session = self.open_compiled(directory)
            except ModelError as error:
                raise ModelError(f"{error} Delete {directory}, and it is compiled again.") from error
            if fresh:
                tried.write_text(str(difference(graph, self.threads, partial(self.call, session))))
            if not (found := float(tried.read_text())) < FAR:
                log.warning(
                    "On %s, %s differs from the CPU by %.0f%% on a trial input, so its answers may be wrong. "
                    "Check them with foveal verify, or export with other buckets or another precision.",
                    *(self.name, graph.name, 100 * found),
                )
        return session
