"""The time to embed a page, beside transformers, for a random checkpoint of ColQwen2's size."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import foveal
from benchmarks.figures import summary, table
from benchmarks.machine import describe_machine
from benchmarks.measured import measured
from benchmarks.page_vectors import WIDTH, draw_page
from benchmarks.peer_checkpoints import write_for_peers
from benchmarks.recipes import RECIPES

BACKBONE, MAX_PIXELS = "Qwen2-VL-2B", 602_112
SIDES = ("Foveal int8", "transformers float32", "transformers bfloat16")


def write_retriever(folder: Path) -> Path:
    """The backbone, and an adapter that holds only the projection."""
    base = write_for_peers(folder / "base", BACKBONE)
    settings = json.loads((path := base / "preprocessor_config.json").read_bytes())
    path.write_text(json.dumps(settings | {"max_pixels": MAX_PIXELS}))
    (adapter := folder / "adapter").mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    weight = np.random.default_rng(0).standard_normal(
        (WIDTH, RECIPES[BACKBONE].text["hidden_size"]), np.float32
    )
    tensors = {"custom_text_proj.weight": weight, "custom_text_proj.bias": np.zeros(WIDTH, np.float32)}
    save_file(tensors, adapter / "adapter_model.safetensors")
    return adapter


def with_transformers(base: Path, dtype: str) -> Callable[[Image.Image], object]:
    import torch
    import transformers as hf

    with torch.device("meta"):
        model = hf.ColQwen2ForRetrieval(hf.ColQwen2Config(vlm_config=hf.AutoConfig.from_pretrained(base)))
    model.vlm = hf.AutoModel.from_pretrained(base, dtype=dtype)
    model.embedding_proj_layer = torch.nn.Linear(
        model.embedding_proj_layer.in_features, WIDTH, dtype=model.vlm.dtype
    )
    images = hf.AutoImageProcessor.from_pretrained(base, backend="pil")
    processor = hf.ColQwen2Processor(images, hf.AutoTokenizer.from_pretrained(base))
    return torch.inference_mode()(
        lambda page: model.eval()(**processor(images=[page]), use_cache=False).embeddings[0]
    )


def one_side(side: str, scratch: Path, seed: int) -> None:
    """Prints the seconds that a page takes, after a small one, and its vectors."""
    name, precision = side.split()
    if name == "Foveal":
        model = foveal.load(scratch / precision)
        embed = lambda page: model.embed_pages([page])[0]  # noqa: E731
    else:
        embed = with_transformers(scratch / "base", precision)
    page, _ = draw_page(seed)
    embed(page.resize((112, 112)))
    started = time.perf_counter()
    vectors = embed(page)
    print(json.dumps([time.perf_counter() - started, len(vectors)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, runs = parser.parse_args().rounds, {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        foveal.export(write_retriever(Path(scratch)), Path(scratch, "int8"), precision="int8")
        for seed in range(rounds):
            for side in SIDES:
                run = measured("benchmarks.embedding", "--side", side, scratch, seed)
                runs[side].append((*json.loads(run.output.splitlines()[-1]), run.peak_mb))
    rows = [[side, *map(summary, zip(*each, strict=True))] for side, each in runs.items()]
    leads = [min(each[0] for each in peers) / ours[0] for ours, *peers in zip(*runs.values(), strict=True)]
    print(f"{describe_machine()}\n\n{table(['', 'A page, s', 'Vectors', 'Peak memory, MB'], rows)}")
    print(f"\nTimes faster than the better of transformers' two: {summary(leads)}")


if __name__ == "__main__":
    one_side(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])) if sys.argv[1:2] == ["--side"] else main()
