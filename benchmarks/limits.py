"""What this machine can do at most, and the arithmetic that a request needs."""

import json
import os
import runpy
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

from foveal.manifest import DecoderShape, TowerShape
from foveal.runtime import kernels

_BUILD = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "kernels" / "build.py")))
Operations = dict[str, float]  # by the type that they are done in; a multiply and an add count as two


def measure_limits(threads: int) -> dict[str, float]:
    """Operations a second in f32, with 16-bit inputs and with 8-bit ones, and bytes a second from memory."""
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch) / "limits", Path(__file__).with_suffix(".cpp")
        target = _BUILD.this_machine()
        build = _BUILD.BUILDS[target.architecture][kernels.chosen()]
        flags = ["-std=c++17", "-O3", "-pthread", *_BUILD.cpu_flags(target, build)]
        flags += [f"-D{macro}" for macro in build.macros]
        sources = [source, _BUILD.SOURCES / "cpu.cpp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", program], check=True)
        rates = json.loads(subprocess.check_output([program, str(threads)]))
    rates["int8 and int16"] = 2 / (1 / rates["int8"] + 1 / rates["int16"])  # half of the work in each
    return {name: rate * 1e9 for name, rate in rates.items()}


def describe_limits(limits: Mapping[str, float]) -> str:
    rates = ", ".join(f"{name} {limits[name] / 1e9:,.0f}" for name in ("f32", "int16", "int8"))
    return f"GOP/s: {rates}. Memory: {limits['bytes'] / 1e9:.0f} GB/s."


def tower_operations(tower: TowerShape, patches: int) -> Operations:
    """Of the blocks in one pass, with attention over all of it."""
    weights = 4 * tower.width**2 + (3 if tower.gated else 2) * tower.width * tower.mlp_width
    return {
        "int8": 2 * tower.layers * patches * weights,
        "int8 and int16": 4 * tower.layers * patches**2 * tower.width,
    }


def prefill_operations(decoder: DecoderShape, tokens: int) -> Operations:
    """Of a small decoder, whose products take 16-bit inputs on every CPU."""
    attended = decoder.heads * decoder.head_size
    weights = decoder.width * (
        2 * attended + 2 * decoder.kv_heads * decoder.head_size + 3 * decoder.mlp_width
    )
    return {"int16": 2 * decoder.layers * tokens * weights, "f32": 2 * decoder.layers * tokens**2 * attended}
