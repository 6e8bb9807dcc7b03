"""Compiles the kernels: one library for each instruction set, and one that asks the CPU which it has.

hatch_build.py calls this when Foveal is installed. To cross-compile, run it with ziglang installed:

    python kernels/build.py aarch64-macos DIRECTORY
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).parent
ZIG_REQUIREMENT = "ziglang>=0.17,<0.18"
OLDEST_MACOS = 13
ZIG = (sys.executable, "-m", "ziglang", "c++")

FLAGS = (
    *("-std=c++17", "-fvisibility=hidden", "-fno-math-errno", "-fwrapv"),
    "-fno-strict-aliasing",  # packed memory holds bytes, words and floats side by side
    "-ffp-contract=off",  # a row's result must not depend on the size of the tile that computes it
)
_NEWEST_INSTRUCTIONS = {
    "x86_64": "{vex} vpdpbusd %ymm0, %ymm1, %ymm2; tilerelease",
    "aarch64": "smmla v0.4s, v1.16b, v2.16b",
}
_SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}
_OLDEST_SYSTEMS = {
    "linux": "linux-gnu.2.17",
    "macos": f"macos.{OLDEST_MACOS}.0",
    "windows": "windows-gnu",
}  # in Zig's words


@dataclass(frozen=True)
class Build:
    features: tuple[str, ...] = ()  # of the CPU, as compilers name them
    macros: tuple[str, ...] = ()  # which choose among the headers in isa/

    def plus(self, features: str, macro: str) -> "Build":
        return Build((*self.features, *features.split()), (*self.macros, macro))


_AVX2 = Build(("avx2", "fma", "f16c"))
_AVX512BW = _AVX2.plus("avx512f avx512bw avx512dq avx512vl", "USE_AVX512")
_AVX512 = _AVX512BW.plus("avx512vnni", "USE_VNNI")
_DOTPROD = Build(("dotprod",))
BUILDS = {
    "x86_64": {
        "amx": _AVX512.plus("amx-tile amx-int8", "USE_AMX"),
        "avx512": _AVX512,
        "avxvnni": _AVX2.plus("avxvnni", "USE_VNNI"),
        "avx512bw": _AVX512BW,
        "avx2": _AVX2,
        "cpu": Build(),
    },
    "aarch64": {"i8mm": _DOTPROD.plus("i8mm", "USE_I8MM"), "dotprod": _DOTPROD, "cpu": Build()},
}


@dataclass(frozen=True)
class Target:
    architecture: str  # a key of BUILDS
    system: str  # "linux", "macos" or "windows"

    def library(self, name: str) -> str:
        return f"kernels-{name}{_SUFFIXES[self.system]}"


def this_machine() -> Target | None:
    """The target that this Python runs, or None if there are no kernels for it."""
    system = {"linux": "linux", "darwin": "macos", "win32": "windows"}.get(sys.platform)
    # An x86 Python also runs on Arm under Windows, where platform.machine() would name the hardware.
    machine = sysconfig.get_platform().rpartition("-")[2] if sys.platform == "win32" else os.uname().machine
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return Target(architecture, system) if system and architecture in BUILDS and sys.maxsize > 2**32 else None


def compiler_for(target: Target) -> Sequence[str]:
    """The compiler that CXX names, or else the system's. Zig's if that one lacks an instruction set."""
    chosen = shlex.split(os.environ.get("CXX", ""), posix=target.system != "windows")
    if not chosen and target.system == "windows":  # MinGW's would need its own DLLs at run time
        return ZIG
    compiler, builds = chosen or ["c++"], BUILDS[target.architecture].values()
    flags = cpu_flags(
        target, Build(tuple(dict.fromkeys(each for build in builds for each in build.features)))
    )
    # The assembler can be older than the compiler, so the check goes as far as an object file.
    source = f'#include <mutex>\nvoid check() {{ asm("{_NEWEST_INSTRUCTIONS[target.architecture]}"); }}\n'
    check = [*compiler, *FLAGS, *flags, "-c", "-x", "c++", "-", "-o", os.devnull]
    try:
        subprocess.run(check, input=source.encode(), capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ZIG
    return compiler


def compile_all(target: Target, directory: Path, compiler: Sequence[str]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(
            pool.map(lambda name: compile_one(target, name, directory, compiler), BUILDS[target.architecture])
        )


def compile_one(target: Target, name: str, directory: Path, compiler: Sequence[str]) -> None:
    build, library = BUILDS[target.architecture][name], directory / target.library(name)
    command = [*compiler, *_system_flags(target, compiler)]
    flags = [*FLAGS, *(f"-D{macro}" for macro in build.macros)]
    flags += _zig_cpu_flags(build) if compiler == ZIG else cpu_flags(target, build)
    # ONNX Runtime unloads a library with its session, and threads that have used it can outlive that.
    linking = ["-shared", *["-Wl,-z,nodelete"] * (target.system == "linux"), *["-s"] * (compiler == ZIG)]
    source = SOURCES / ("cpu.cpp" if name == "cpu" else "library.cpp")
    # A running process may have the old library mapped, so it is replaced and never written over.
    with TemporaryDirectory(dir=directory, prefix=".kernels-") as scratch:
        compiled, draft = Path(scratch) / f"{name}.o", Path(scratch) / library.name
        subprocess.run([*command, *flags, "-c", source, "-o", compiled], check=True)
        # The link names no instruction set, or Zig would build its C++ library again for each.
        subprocess.run([*command, *linking, compiled, "-o", draft], check=True)
        draft.replace(library)


def _system_flags(target: Target, compiler: Sequence[str]) -> list[str]:
    flags = ["-O3"] if target.system == "windows" else ["-O3", "-fPIC"]
    if compiler == ZIG:
        return [*flags, "-g0", "-target", f"{target.architecture}-{_OLDEST_SYSTEMS[target.system]}"]
    return [*flags, f"-mmacosx-version-min={OLDEST_MACOS}.0"] if target.system == "macos" else flags


def cpu_flags(target: Target, build: Build) -> list[str]:
    if target.architecture == "x86_64":
        return [f"-m{feature}" for feature in build.features]
    return ["+".join(["-march=armv8.2-a", *build.features])] if build.features else []


def _zig_cpu_flags(build: Build) -> list[str]:
    return ["+".join(["-mcpu=baseline", *(feature.replace("-", "_") for feature in build.features)])]


if __name__ == "__main__":
    wanted, place = sys.argv[1:]
    Path(place).mkdir(parents=True, exist_ok=True)
    compile_all(Target(*wanted.split("-")), Path(place), ZIG)
