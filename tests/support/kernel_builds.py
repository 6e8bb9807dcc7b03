"""The builds of the kernels to test: those that this CPU runs, and the other x86 ones on stand-ins."""

import runpy
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from foveal.runtime import kernels

compiling = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "build.py")))
_X86 = compiling.BUILDS["x86_64"]
_scratch = tempfile.TemporaryDirectory()


def native_builds():
    """Parameters for a test. The newest and the oldest run in CI, and any between them are proofs."""
    native = kernels.runnable()
    return [name if name in (native[0], native[-1]) else _proof(name) for name in native]


def every_build():
    """The native builds, and then those on stand-ins, which are slow and so are proofs."""
    native = kernels.runnable()
    can_stand_in = "avx2" in native and shutil.which("c++")
    return [
        *native_builds(),
        *(_proof(name) for name in _X86 if can_stand_in and name not in (*native, "cpu")),
    ]


def _proof(name):
    return pytest.param(name, marks=pytest.mark.proof)


@cache
def library(name):
    if name in kernels.runnable():
        return kernels.library(name)
    path = Path(_scratch.name) / kernels.library(name).name
    flags = [
        *compiling.FLAGS,
        "-O1",
        "-shared",
        "-fPIC",
        "-Wno-psabi",
        *(f"-m{each}" for each in _X86["avx2"].features),
    ]
    flags += [f"-D{macro}" for macro in ("STAND_INS", *_X86[name].macros)]
    flags += [f"-I{Path(__file__).with_name('stand_ins')}"]
    subprocess.run(["c++", *flags, compiling.SOURCES / "library.cpp", "-o", path], check=True)
    return path
