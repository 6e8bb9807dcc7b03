"""The runtimes of the speed benchmark: how each converts a checkpoint, and how each is started."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.runners import Setup

PEERS = ("llama.cpp", "openvino", "transformers")
_GENAI_REFUSES = ("idefics3", "smolvlm")
# OpenVINO's tools report usage unless they believe that they are in CI.
_QUIET = {"CI": "true", "NNCF_CI": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Side:
    label: str
    python: Path
    setup: Setup
    converters: Sequence[Sequence[object]] = ()
    variables: tuple[tuple[str, str], ...] = ()  # of the environment

    def convert(self) -> float:
        """From the downloaded checkpoint, in seconds."""
        shutil.rmtree(self.setup.folder, ignore_errors=True)
        Path(self.setup.folder).mkdir()
        started = time.perf_counter()
        for command in self.converters:
            self._run(*command)
        return time.perf_counter() - started

    def do(self, work: str, **arguments: Any) -> Any:
        """A function of contestant.py, in a new process."""
        task = json.dumps([asdict(self.setup), work, arguments])
        return json.loads(self._run(self.python, "-m", "benchmarks.contestant", task).splitlines()[-1])

    def _run(self, *command: object) -> str:
        variables = os.environ | _QUIET | {"PYTHONPATH": str(peers.ROOT)} | dict(self.variables)
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
        if result.returncode:
            sys.exit(f"{self.label} failed:\n{result.stderr[-4000:]}")
        return result.stdout


def ours(common: Setup, precision: str, *, stock: bool = False) -> Side:
    label = f"Foveal, {precision}" + ", stock operators" * stock
    setup = replace(common, runner="ours", precision=precision, folder=f"{common.folder}/{label}")
    export = [sys.executable, "-m", "foveal", "export", setup.checkpoint, "-o", setup.folder]
    export += ["--precision", precision, "--target", setup.device]
    # The first load packs the weights for the kernels, once, so it counts as a part of the export.
    first_load = [sys.executable, "-c", "import foveal, sys; foveal.load(sys.argv[1])", setup.folder]
    return Side(
        label, Path(sys.executable), setup, [export, first_load], (("FOVEAL_KERNELS", "off"),) * stock
    )


def peer(common: Setup, name: str) -> Side:
    setup = replace(common, folder=f"{common.folder}/{name}")
    return dict(zip(PEERS, (_llama_cpp, _openvino, _transformers), strict=True))[name](setup)


def _llama_cpp(setup: Setup) -> Side:
    home = peers.llama_cpp()
    python = home / "bin" / "python"
    convert = [python, home / "source" / "convert_hf_to_gguf.py", setup.checkpoint, "--outtype", "q8_0"]
    model = [*convert, "--outfile", f"{setup.folder}/model.gguf"]
    if _model_type(setup).startswith(
        "qwen3_5"
    ):  # neither side uses its draft head, and a random one has none
        model.append("--no-mtp")
    tower = [*convert, "--outfile", f"{setup.folder}/mmproj-model.gguf", "--mmproj"]
    return Side("llama.cpp, q8_0", python, replace(setup, runner="llama_cpp"), [model, tower])


def _openvino(setup: Setup) -> Side:
    programs = peers.openvino() / "bin"
    export = [programs / "optimum-cli", "export", "openvino", "--model", setup.checkpoint, setup.folder]
    export += ["--task", "image-text-to-text", "--weight-format", "int8"]
    runner = "optimum_intel" if _model_type(setup) in _GENAI_REFUSES else "openvino_genai"
    return Side("OpenVINO, int8", programs / "python", replace(setup, runner=runner), [export])


def _model_type(setup: Setup) -> str:
    return json.loads(Path(setup.checkpoint, "config.json").read_bytes())["model_type"]


def _transformers(setup: Setup) -> Side:
    setup = replace(setup, runner="generating", precision="f32" if setup.device == "cpu" else "f16")
    return Side(f"transformers, {setup.precision}", Path(sys.executable), setup)
