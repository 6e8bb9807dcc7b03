"""Exports a random checkpoint of each family's real size, and runs it on a picture or a video."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.random_checkpoints import write_checkpoint
from benchmarks.recipes import RECIPES, RETRIEVERS
from benchmarks.speed import SIGN
from benchmarks.video import write_video
from foveal.manifest import read_manifest

MODELS = RECIPES | RETRIEVERS
COLUMNS = (
    "Size of",
    "Layers",
    "Parameters",
    "Export, s",
    "Export, MB",
    "Folder, MB",
    "Prompt tokens",
    "First token, s",
    "Decode, tokens/s",
    "Run, MB",
)


def cells(name: str, layers: int | None, precision: str, scratch: Path) -> list[str]:
    recipe = MODELS[name]
    checkpoint, folder = write_checkpoint(scratch / "checkpoint", recipe, layers), scratch / "folder"
    export = measured("foveal", "export", checkpoint, "-o", folder, "--precision", precision)
    shutil.rmtree(checkpoint)
    manifest = read_manifest(folder)
    return [
        name,
        f"{manifest.decoder.layers} of {recipe.text['num_hidden_layers']}",
        f"{manifest.parameters / 1e9:.2f} B",
        f"{export.seconds:.0f}",
        f"{export.peak_mb:,.0f}",
        f"{sum(manifest.files.values()) / 1e6:,.0f}",
        *(_indexing(folder, scratch) if manifest.retrieval else _answering(folder, recipe.frames, scratch)),
    ]


def _indexing(folder: Path, scratch: Path) -> list[str]:
    run = measured("foveal", "index", scratch / "index", SIGN, "-m", folder)
    return ["", "", "", f"{run.peak_mb:,.0f}"]


def _answering(folder: Path, frames: int | None, scratch: Path) -> list[str]:
    medium: list[object] = [SIGN]
    if frames:
        write_video(scratch / "video.mp4", minutes=1)
        medium = [scratch / "video.mp4", "--max-frames", frames]
    run = measured("foveal", "run", "What is this?", *medium, "-m", folder, "--max-tokens", 32, "--json")
    answer = json.loads(run.output)
    return [
        f"{answer['prompt_tokens']:,}",
        f"{answer['timings']['first_token_s']:.1f}",
        f"{answer['timings']['decode_tokens_per_s']:.1f}",
        f"{run.peak_mb:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", nargs="+", type=int, default=[None], help="of the decoder")
    parser.add_argument("--precision", default="int4")
    given = parser.parse_args()

    print(f"{describe_machine()}; {given.precision}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in given.models:
        for layers in given.layers:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"| {' | '.join(cells(name, layers, given.precision, Path(scratch)))} |", flush=True)


if __name__ == "__main__":
    main()
