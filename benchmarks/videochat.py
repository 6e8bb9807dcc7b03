"""VideoChat-Flash at its real widths: the tower over more and more frames, and what HiCo saves in prefill."""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import foveal
from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.random_checkpoints import write_checkpoint
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.video import write_video
from foveal.families.videochat_flash.config import MODEL_TYPE, Settings
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Attachment, read_medium
from foveal.runtime.host import peak_bytes

MODELS = [name for name, recipe in RECIPES.items() if recipe.model_type == MODEL_TYPE]
TOKENS_A_FRAME, BLOCKS = 16, 4


def with_blocks(recipe: Recipe, count: int, folder: Path, layers: int | None) -> Path:
    last = count - 1 - Settings.model_validate(recipe.config(layers)).encoder.depth
    return write_checkpoint(
        folder, replace(recipe, tower=recipe.tower | {"mm_vision_select_layer": last}), layers
    )


def time_tower(folder: str, video: str, frames: int) -> tuple[float, int]:
    """Seconds from the file's path to the features, and the most bytes added to the loaded model."""
    model = foveal.load(folder)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading, which would hide this one
    loaded, started = peak_bytes(), time.perf_counter()
    layout = model._prompts.lay_out(Attachment(read_medium(video)), Framing(fps=30, max_frames=frames))
    assert len(model._engine.encode(layout)) == frames * TOKENS_A_FRAME
    return time.perf_counter() - started, peak_bytes() - loaded


def tower(recipe: Recipe, counts: Sequence[int], scratch: Path) -> None:
    folder = foveal.export(
        with_blocks(recipe, BLOCKS, scratch / "checkpoint", 1), scratch / "folder", precision="int4"
    )
    width = recipe.text["hidden_size"]
    write_video(video := scratch / "video.mp4", minutes=1)
    print(
        "| Frames | Seconds | Seconds a clip | Added memory, MB | Features, MB | The rest, MB |\n|"
        + "---|" * 6
    )
    for frames in counts:
        run = measured("benchmarks.videochat", "tower", "--one", folder, video, frames)
        (seconds, added), features = map(float, run.output.split()), frames * TOKENS_A_FRAME * width * 4
        memory = " | ".join(f"{each / 1e6:,.0f}" for each in (added, features, added - features))
        print(f"| {frames} | {seconds:.1f} | {4 * seconds / frames:.2f} | {memory} |", flush=True)


def hico(recipe: Recipe, counts: Sequence[int], scratch: Path) -> None:
    """The video comes already encoded, so the first token waits for the decoder alone."""
    checkpoint = with_blocks(recipe, 1, scratch / "checkpoint", None)
    width = recipe.text["hidden_size"]
    folders = [
        foveal.export(checkpoint, scratch / str(on), precision="int4", hico=on) for on in (False, True)
    ]
    print("| Frames | Prompt tokens | Prefill, s | With HiCo, s | Times sooner | Tokens/s | With HiCo |")
    print("|" + "---|" * 7)
    for frames in counts:
        rows = np.random.default_rng(0).standard_normal((frames * TOKENS_A_FRAME, width), np.float32)
        foveal.EncodedMedium(rows, (frames // 4, 1, 1), times=range(frames)).save(video := scratch / "video")
        ask = ("run", "What happens?", video, "--max-tokens", 32, "--json")
        runs = [measured("foveal", *ask, "-m", folder) for folder in folders]
        answers = [json.loads(run.output) for run in runs]
        whole, dropped = (answer["timings"]["first_token_s"] for answer in answers)
        times = f"{whole:.1f} | {dropped:.1f} | {whole / dropped:.2f}"
        rates = " | ".join(f"{answer['timings']['decode_tokens_per_s']:.1f}" for answer in answers)
        print(f"| {frames} | {answers[0]['prompt_tokens']:,} | {times} | {rates} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tower", "hico"])
    parser.add_argument("--model", choices=MODELS, default="VideoChat-Flash-7B")
    parser.add_argument("--frames", nargs="+", type=int)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(*time_tower(*given.one[:2], int(given.one[2])))
        return

    print(f"{describe_machine()}\n")
    run, counts = (tower, [64, 160, 320, 640]) if given.part == "tower" else (hico, [64, 256])
    with tempfile.TemporaryDirectory() as scratch:
        run(RECIPES[given.model], given.frames or counts, Path(scratch))


if __name__ == "__main__":
    main()
