"""Exports random quantised checkpoints of real widths, and takes the peak memory of that and of an answer."""

import argparse
import json
import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import foveal
from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.random_checkpoints import RECIPES, Recipe, _write_text_files
from foveal.checkpoint.quantised.estimate import EstimatedTensors
from foveal.checkpoint.source import locate
from foveal.checkpoint.stored import numpy_type
from foveal.compiler.graphs import sketch
from foveal.compiler.recipe import Recipe as FolderRecipe
from foveal.families.registry import family_of
from foveal.manifest import read_manifest

_SMALL = RECIPES["Qwen3.5-0.8B"]
_WIDE = {
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "full_attention_interval": 2,  # so that two layers have both mixers
    "tie_word_embeddings": False,
}
MODELS = {
    "Qwen3.6-27B": replace(_SMALL, text=_SMALL.text | _WIDE, tower={"out_hidden_size": 5120}),
    "Qwen3-VL-30B-A3B": RECIPES["Qwen3-VL-30B-A3B"],
}
_UNQUANTISED = ["re:.*in_proj_[ab]$", "re:.*mlp.gate$"]
_PACKED = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
FORMATS: dict[str, dict[str, Any]] = {  # all but AWQ and FP8 have a quantised head
    "awq": {"quant_method": "awq", "modules_to_not_convert": _UNQUANTISED},
    "gptq": {"quant_method": "gptq", "bits": 4, "lm_head": True}
    | {"desc_act": True, "dynamic": {f"-:{each[3:]}": {} for each in _UNQUANTISED}},
    "packed": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": _PACKED},
        "ignore": _UNQUANTISED,
    },
    "fp8": {"quant_method": "fp8", "modules_to_not_convert": _UNQUANTISED},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _UNQUANTISED},
}
_POOL = 1 << 22  # random values, which a larger tensor repeats


@dataclass(frozen=True)
class Part:
    dtype: str
    shape: tuple[int, ...]
    values: Any  # repeated to fill the shape


class Parts:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._floats = (0.02 * random.standard_normal(_POOL, np.float32)).astype(numpy_type("BF16"))
        self._bytes = random.integers(0, 256, _POOL, np.uint8)
        self._fp8 = random.standard_normal(_POOL, np.float32).astype(numpy_type("F8_E4M3"))

    def plain(self, name: str, shape: tuple[int, ...]) -> Part:
        return Part("BF16", shape, [1] if len(shape) == 1 and name.endswith("weight") else self._floats)

    def quantised(self, form: str, outputs: int, inputs: int) -> dict[str, Part]:
        """By what follows the layer's name."""
        words, groups = self._bytes.view(np.int32), inputs // 128
        transposed = {
            "qzeros": Part("I32", (groups, outputs // 8), [0x76877876]),
            "scales": Part("F16", (groups, outputs), [0.004]),
        }
        return {
            "awq": transposed | {"qweight": Part("I32", (inputs, outputs // 8), words)},
            "gptq": transposed
            | {
                "qweight": Part("I32", (inputs // 8, outputs), words),
                "g_idx": Part("I32", (inputs,), range(groups)),
            },
            "packed": {
                "weight_packed": Part("I32", (outputs, inputs // 8), words),
                "weight_scale": Part("BF16", (outputs, inputs // 32), [0.004]),
                "weight_shape": Part("I64", (2,), [outputs, inputs]),
            },
            "fp8": {
                "weight": Part("F8_E4M3", (outputs, inputs), self._fp8),
                "weight_scale_inv": Part("F32", (math.ceil(outputs / 128), groups), [0.02]),
            },
            "nvfp4": {
                "weight": Part("U8", (outputs, inputs // 2), self._bytes),
                "weight_scale": Part("F8_E4M3", (outputs, inputs // 16), [1]),
                "weight_scale_2": Part("F32", (), [0.007]),
            },
        }[form]


def write_checkpoint(folder: Path, recipe: Recipe, form: str, layers: int) -> Path:
    folder.mkdir()
    config = recipe.config(layers) | {"quantization_config": FORMATS[form]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe.processor))
    _write_text_files(folder, recipe)
    checkpoint = locate(folder)
    blueprint, settings = family_of(checkpoint).read(checkpoint), checkpoint.quantisation()
    assert settings is not None
    tensors = EstimatedTensors(settings, blueprint.naming, blueprint.names, None)
    sketch(blueprint, tensors, FolderRecipe("f32"))

    make, quantised, parts = Parts(), tensors.quantised(), {}
    for name, shape in tensors._taken.items():
        if name in quantised:
            parts |= {
                name.removesuffix("weight") + end: part for end, part in make.quantised(form, *shape).items()
            }
        else:
            parts[name] = make.plain(name, shape)
    _write(folder / "model.safetensors", parts, empty=blueprint.names.table)
    return folder


def _write(path: Path, parts: dict[str, Part], empty: str) -> None:
    """The tensor `empty` is a hole in the file. Its zeros take no disk, and as much memory as any values."""
    header, end = {}, 0
    for name, part in parts.items():
        offsets = [end, end := end + math.prod(part.shape) * numpy_type(part.dtype).itemsize]
        header[name] = {"dtype": part.dtype, "shape": part.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name in parts.keys() - {empty}:
            values, count = (
                np.asarray(parts[name].values, numpy_type(parts[name].dtype)),
                math.prod(parts[name].shape),
            )
            run = np.tile(values, max(1, min(count, _POOL) // len(values)))
            file.seek(start + header[name]["data_offsets"][0])
            file.writelines(run[:left].tobytes() for left in range(count, 0, -len(run)))


def cells(name: str, form: str, layers: int, scratch: Path, *, run: bool) -> list[str]:
    checkpoint, folder = (
        write_checkpoint(scratch / "checkpoint", MODELS[name], form, layers),
        scratch / "folder",
    )
    export = measured("benchmarks.quantised", "--export", checkpoint, folder)
    shutil.rmtree(checkpoint)
    manifest = read_manifest(folder)
    assert manifest.quantisation is not None
    row = [name, form, *(f"{manifest.quantisation[each] / 1e9:.2f}" for each in ("kept", "rounded_again"))]
    row += [f"{export.peak_mb:,.0f}", f"{sum(manifest.files.values()) / 1e6:,.0f}"]
    if run:
        answer = measured("foveal", "run", "Why? " * 50, "-m", folder, "--max-tokens", 32, "--json")
        timings = json.loads(answer.output)["timings"]
        row += [
            f"{timings['first_token_s']:.2f}",
            f"{timings['decode_tokens_per_s']:.1f}",
            f"{answer.peak_mb:,.0f}",
        ]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=int, default=2, help="of the decoder")
    parser.add_argument("--run", action="store_true", help="also answer a prompt")
    parser.add_argument("--export", nargs=2, help=argparse.SUPPRESS)  # the process that is measured
    given = parser.parse_args()
    if given.export:
        with mock.patch("os.cpu_count", return_value=64):  # each thread that writes weights takes memory
            foveal.export(*given.export)
        return

    columns = ["Widths of", "Format", "Kept, B", "Rounded again, B", "Export, MB", "Folder, MB"]
    columns += ["First token, s", "Decode, tokens/s", "Run, MB"] * given.run
    print(f"{describe_machine()}; {given.layers} layers\n")
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name in given.models:
        for form in given.formats:
            with tempfile.TemporaryDirectory() as scratch:
                row = cells(name, form, given.layers, Path(scratch), run=given.run)
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
