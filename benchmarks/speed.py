"""Foveal beside its peers, on the same model, pictures, tiles and cores."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps
from tqdm import tqdm

import foveal
from benchmarks import sides
from benchmarks.chart import draw_chart
from benchmarks.contestant import PROMPTS
from benchmarks.figures import Figures, tables
from benchmarks.machine import describe_machine
from benchmarks.peer_checkpoints import FOR_PEERS, write_for_peers
from benchmarks.runners import Setup
from benchmarks.sides import Side
from foveal.options import DEFAULT_MODEL
from foveal.runtime.host import usable_cores

SIGN = Path(__file__).parent.parent / "examples" / "sign.png"


def checkpoint_of(model: str, scratch: Path) -> Path:
    """A copy with no links, which every converter can read."""
    if model in FOR_PEERS:
        return write_for_peers(scratch / "checkpoint", model)
    source = model if Path(model).is_dir() else snapshot_download(model, ignore_patterns=["*/*", "*.md"])
    return Path(shutil.copytree(source, scratch / "checkpoint"))


def plain(picture: str, scratch: Path) -> str:
    """As an RGB PNG, since the peers do not read every mode and format."""
    path = f"{tempfile.mkdtemp(dir=scratch)}/picture.png"
    Image.open(picture).convert("RGB").save(path)
    return path


def race(field: Sequence[Side], given: argparse.Namespace, scratch: Path) -> dict[str, list[Figures]]:
    """In turns, so that a slow spell of the machine hits every side."""
    first = str(scratch / "mirrored.png")  # as much work as the picture, and no cache takes one for the other
    timed = plain(given.picture, scratch)
    ImageOps.mirror(Image.open(timed)).save(first)
    runs: dict[str, list[Figures]] = {side.label: [] for side in field}
    for turn, side in enumerate(tqdm([*field] * given.rounds, disable=None)):
        earlier = runs[side.label]
        export = side.convert() if turn // len(field) < given.exports else earlier[-1]["export_s"]
        run = side.do("race", launched=time.time(), first=first, timed=timed, tokens=given.tokens)
        earlier.append(run | {"export_s": export, "from_checkpoint_s": export + run["first_answer_s"]})
        tqdm.write(f"{side.label}: {json.dumps(earlier[-1])}", sys.stderr)
    return runs


def agreements(field: Sequence[Side], pictures: Sequence[str], tokens: int) -> Mapping[str, str]:
    """The share of each side's own greedy tokens that f32 would choose too, after the same words."""
    cases = [(prompt, picture) for picture in pictures for prompt in PROMPTS]
    answers = {side.label: side.do("answers", cases=cases, tokens=tokens) for side in field}
    same: dict[str, list[bool]] = {label: [] for label in answers}
    with foveal.load(field[0].setup.checkpoint, precision="f32") as model:
        stops = set(model._manifest.stop_token_ids)
        for at, (prompt, picture) in enumerate(tqdm(cases, disable=None)):
            for label, replies in answers.items():
                exact = np.argmax(model._forced(prompt, [picture], {}, replies[at]), axis=-1).tolist()
                for token, wanted in zip(replies[at], exact, strict=False):
                    if wanted not in stops:
                        same[label].append(token == wanted)
                    if stops & {token, wanted}:  # each side goes past the end in a way of its own
                        break
    return {label: f"{np.mean(each):.1%} of {len(each):,}" for label, each in same.items()}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help=f"or {' or '.join(FOR_PEERS)}, for random weights of that size"
    )
    parser.add_argument("--picture", default=str(SIGN))
    parser.add_argument("--agree-on", nargs="*", default=[str(SIGN)], help="pictures for the agreement")
    parser.add_argument("--peers", nargs="*", choices=sides.PEERS)
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    parser.add_argument("--stock", action="store_true", help="also run Foveal without its own kernels")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--exports", type=int, default=sys.maxsize, help="convert only in the first rounds")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    return parser.parse_args()


def main() -> None:
    given = arguments()
    usual = ["llama.cpp", "openvino"] if given.device == "cpu" else ["transformers"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        common = Setup("", str(checkpoint_of(given.model, scratch)), name, "", given.device, given.threads)
        ours = [sides.ours(common, precision) for precision in given.precisions]
        ours += [sides.ours(common, given.precisions[0], stock=True)] * given.stock
        peers = [sides.peer(common, peer) for peer in (usual if given.peers is None else given.peers)]
        runs = race([*ours, *peers], given, scratch)
        work = {label: (each[0]["prompt_tokens"], each[0]["tokens"]) for label, each in runs.items()}
        if np.ptp([*work.values()], axis=0).max() > 1:  # llama.cpp gives SmolVLM one more line break
            sys.exit(f"The sides did different work (prompt tokens, answer tokens): {work}")
        pictures = [plain(each, scratch) for each in given.agree_on]
        measurable = pictures and given.model not in FOR_PEERS  # random weights have no clear top token
        agreement = agreements([*ours, *peers], pictures, given.tokens) if measurable else {}

    machine = f"{describe_machine(given.device)}; {given.threads} threads"
    print(machine)
    print("{} prompt tokens, {} answer tokens;".format(*work[ours[0].label]), f"{given.rounds} rounds\n")
    print(tables(runs, agreement, [side.label for side in peers]))
    if given.chart:
        draw_chart(given.chart, runs, f"{given.model} on {machine}")


if __name__ == "__main__":
    main()
