"""Exports a random checkpoint of each family's real size, and has it answer about a picture or a video."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.random_checkpoints import RECIPES, write_checkpoint
from benchmarks.speed import SIGN
from benchmarks.video import write_video
from foveal.manifest import read_manifest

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
    checkpoint, folder = write_checkpoint(scratch / "checkpoint", RECIPES[name], layers), scratch / "folder"
    export = measured("foveal", "export", checkpoint, "-o", folder, "--precision", precision)
    shutil.rmtree(checkpoint)
    medium: list[object] = [SIGN]
    if frames := RECIPES[name].frames:
        write_video(scratch / "video.mp4", minutes=1)
        medium = [scratch / "video.mp4", "--max-frames", frames]
    run = measured("foveal", "run", "What is this?", *medium, "-m", folder, "--max-tokens", 32, "--json")
    answer, manifest = json.loads(run.output), read_manifest(folder)
    return [
        name,
        f"{manifest.decoder.layers} of {RECIPES[name].text['num_hidden_layers']}",
        f"{manifest.parameters / 1e9:.2f} B",
        f"{export.seconds:.0f}",
        f"{export.peak_mb:,.0f}",
        f"{sum(manifest.files.values()) / 1e6:,.0f}",
        f"{answer['prompt_tokens']:,}",
        f"{answer['timings']['first_token_s']:.1f}",
        f"{answer['timings']['decode_tokens_per_s']:.1f}",
        f"{run.peak_mb:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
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
