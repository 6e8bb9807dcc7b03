"""Compiles the CPU kernels into the package. Where that cannot be done, Foveal runs on stock operators."""

import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = [
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fwrapv"),
    "-ffp-contract=off",  # a row's result must not depend on the size of the tile that computes it
    "-Wl,-z,nodelete",  # ONNX Runtime unloads a library with its session, and other sessions hold its memory
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
LIBRARIES = {"cpu": ("cpu.cpp", []), "avx2": ("library.cpp", AVX2), "avx512": ("library.cpp", AVX512)}


def library(root: Path, name: str) -> Path:
    return root / "src" / "foveal" / "runtime" / f"kernels-{name}.so"


def compile_library(root: Path, name: str) -> None:
    source, flags = LIBRARIES[name]
    compiler, target = shlex.split(os.environ.get("CXX") or "c++"), library(root, name)
    draft = target.with_suffix(f".{os.getpid()}.so")  # a running process may have the old one mapped
    subprocess.run([*compiler, *FLAGS, *flags, root / "kernels" / source, "-o", draft], check=True)
    draft.replace(target)


class Kernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        root = Path(self.root)
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda name: compile_library(root, name), LIBRARIES))
        except (OSError, subprocess.CalledProcessError) as error:
            for name in LIBRARIES:  # an editable install would run the old ones
                library(root, name).unlink(missing_ok=True)
            self.app.display_warning(f"Foveal's CPU kernels were not built, so it will be slower: {error}")
            return
        build_data["artifacts"] += [f"/{library(Path(), name)}" for name in LIBRARIES]
        build_data |= {"pure_python": False, "tag": "py3-none-linux_x86_64"}
