"""Compiles the CPU kernels into the package. Where that cannot be done, Foveal runs on stock operators."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path("src", "foveal", "runtime")

build = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "kernels" / "build.py")))


class Kernels(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """On a machine with no suitable compiler, pip installs Zig's for the build."""
        target = build.this_machine()
        return [build.ZIG_REQUIREMENT] if target and build.compiler_for(target) == build.ZIG else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not (target := build.this_machine()):
            return
        libraries = [PACKAGE / target.library(name) for name in build.BUILDS[target.architecture]]
        try:
            build.compile_all(target, self.root / PACKAGE, build.compiler_for(target))
        except (OSError, subprocess.CalledProcessError) as error:
            for library in libraries:  # an editable install would run the old ones
                (self.root / library).unlink(missing_ok=True)
            self.app.display_warning(f"Foveal's CPU kernels were not built, so it will be slower: {error}")
            return
        build_data["artifacts"] += [f"/{library.as_posix()}" for library in libraries]
        build_data |= {"pure_python": False, "tag": f"py3-none-{_platform_tag(target)}"}


def _platform_tag(target: Any) -> str:
    """The libraries do not use Python's interface, so one wheel serves every version of Python."""
    if target.system == "macos":  # Python itself may be built for both architectures
        return f"macosx_{build.OLDEST_MACOS}_0_{target.architecture.replace('aarch64', 'arm64')}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
