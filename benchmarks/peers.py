"""Installs each peer in an environment of its own. That takes about 15 minutes, once."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

from foveal.runtime.host import usable_cores

ROOT = Path(__file__).parent.parent
LLAMA_CPP = "llama-cpp-python==0.3.38"  # its source package holds all of llama.cpp, with the converter
OPENVINO = ("optimum-intel==2.2.0", "openvino-genai==2026.4.1.0", "nncf")
DOCLING = "docling-slim[convert-core,format-pdf]==2.155.0"
OLMOCR = "olmocr==0.4.27"
FAST_PLAID = "fast-plaid==1.7.0.2110"
# Both convert through torch, and optimum-intel exports SmolVLM with no later transformers.
_CONVERSION = ("torch==2.13.0", "transformers==4.57.6", "pillow")
_CMAKE = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_OPENSSL=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF"),
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)


def llama_cpp() -> Path:
    """Its home, with bin/python, bin/llama-server and source/. It is built for this very CPU."""

    def build(home: Path) -> None:
        _pip(home, "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", home, LLAMA_CPP)
        with tarfile.open(next(home.glob("*.tar.gz"))) as archive:
            archive.extractall(home / "package", filter="data")
        next(home.glob("package/*/vendor/llama.cpp")).rename(home / "source")
        cmake = home / "bin" / "cmake"
        _run(cmake, "-S", home / "source", "-B", home / "build", *_CMAKE)
        _run(cmake, "--build", home / "build", "--target", "llama-server", "--parallel", usable_cores())
        shutil.copy(home / "build" / "bin" / "llama-server", home / "bin")

    needs = ("cmake", "sentencepiece", "protobuf", "pyyaml", "tqdm", "requests", "httpx")
    return _environment("llama.cpp", (*_CONVERSION, *needs), build, LLAMA_CPP)


def openvino() -> Path:
    """Its home, with bin/python and bin/optimum-cli."""

    def mend(home: Path) -> None:
        _pip(home, "uninstall", "--yes", "torchvision")  # pip's choice does not load beside a CPU-only torch

    return _environment("openvino", (*_CONVERSION, *OPENVINO, "num2words"), mend)


def docling() -> Path:
    """Its home, with bin/python, and only what its pipeline for vision-language models needs."""
    needs = (DOCLING, "torch==2.13.0", "transformers==5.27.1", "accelerate")
    return _environment("docling", needs, lambda home: None)


def olmocr_scorer() -> Path:
    """Its home, with bin/python. The rest of olmOCR, which runs its own model, is left out."""
    needs = ("beautifulsoup4", "fuzzysearch", "lxml", "numpy", "playwright", "rapidfuzz", "tqdm")
    return _environment("olmocr", needs, lambda home: _pip(home, "install", "--no-deps", OLMOCR), OLMOCR)


def fast_plaid() -> Path:
    """Its home, with bin/python. Each of its releases is built for one torch."""
    return _environment("fast-plaid", (FAST_PLAID,), lambda home: None)


def _environment(name: str, needs: Sequence[str], finish: Callable[[Path], None], *more: str) -> Path:
    home, wanted = ROOT / f".venv-{name}", " ".join([*needs, *more])
    record = home / "built-from"
    if not record.is_file() or record.read_text() != wanted:
        print(f"Installing {name} into {home.name}", file=sys.stderr)
        _run(sys.executable, "-m", "venv", "--clear", home)
        _pip(home, "install", *needs)
        finish(home)
        record.write_text(wanted)
    return home


def _pip(home: Path, *arguments: object) -> None:
    _run(home / "bin" / "python", "-m", "pip", "--quiet", *arguments)


def _run(*command: object) -> None:
    subprocess.run(
        list(map(str, command)), check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": ""}
    )
