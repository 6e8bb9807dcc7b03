"""Vectors with a real model's structure, for as many pages as a benchmark wants. All of it is seeded.

No trained retriever stands behind them: they are SmolVLM's last states under a random projection.
"""

import json
import shutil
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import save_file
from tqdm import tqdm

import foveal
from foveal.home import home
from foveal.options import DEFAULT_MODEL

Floats = NDArray[np.float32]

WIDTH, VECTORS, PARTS, QUERY_VECTORS = 128, 750, 3, 20
SHIFT, NOISE, QUERY_NOISE = 0.2, 0.3, 1.0  # lengths of what is added to a unit vector
_WORDS = " ".join(topics[name] for name in sorted(topics)).split()  # Python's reference manual


def draw_page(seed: int) -> tuple[Image.Image, str]:
    """A4 at 150 dpi, with prose, tables and charts in one or two columns; and some of its words."""
    random, page = np.random.default_rng(seed), Image.new("RGB", (1240, 1754), "white")
    draw, start = ImageDraw.Draw(page), int(random.integers(len(_WORDS) - 3000))
    words, size, columns = iter(_WORDS[start:]), int(random.integers(18, 28)), int(random.integers(1, 3))
    font, width = ImageFont.load_default(size), 1100 // columns - 30

    def take(count: int) -> str:
        return " ".join(next(words) for _ in range(count))

    draw.text((70, 60), take(5), "navy", font_size=44)
    for left in range(70, 1170, 1100 // columns):
        top = 150
        while top < 1400:
            kind = random.choice(["prose", "table", "chart"], p=[0.6, 0.2, 0.2])
            if kind == "prose":
                lines = textwrap.wrap(take(int(random.integers(30, 80))), int(width / size * 1.9))
                draw.multiline_text((left, top), "\n".join(lines), "black", font)
                top += len(lines) * (size + 4) + 30
                continue
            for column, row in np.ndindex(4, 6) if kind == "table" else ():
                x, y = left + column * width // 4, top + row * 40
                draw.rectangle((x, y, x + width // 4, y + 40), outline="grey")
                draw.text(
                    (x + 6, y + 6), str(random.integers(9999)) if column else take(1)[:8], "black", font
                )
            for bar in range(6) if kind == "chart" else ():
                x, colour = left + bar * width // 6, tuple(random.integers(200, size=3).tolist())
                draw.rectangle((x, top + random.integers(180), x + width // 8, top + 210), colour)
                draw.text((x, top + 214), take(1)[:6], "black", font)
            top += 280
    return page, " ".join(_WORDS[start + 5 : start + 13])


def projected_smolvlm(folder: Path) -> Path:
    """A ColSmol checkpoint whose projection is random."""
    base = Path(snapshot_download(DEFAULT_MODEL, ignore_patterns=["*/*", "*.md"]))
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    width = json.loads((base / "config.json").read_bytes())["text_config"]["hidden_size"]
    weight = np.random.default_rng(0).standard_normal((WIDTH, width), np.float32)
    tensors = {"linear.weight": weight, "linear.bias": np.zeros(WIDTH, np.float32)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@dataclass(frozen=True)
class Corpus:
    sources: Floats  # [pages, VECTORS, WIDTH]
    texts: list[Floats]  # the model's vectors for a phrase from each

    @classmethod
    def of(cls, count: int) -> "Corpus":
        """Computed once, and then kept under FOVEAL_HOME."""
        kept = home() / "benchmarks" / f"page-vectors-{count}.npz"
        if not kept.is_file():
            pages, phrases = zip(*map(draw_page, range(count)), strict=True)
            with tempfile.TemporaryDirectory() as name:
                folder = foveal.export(projected_smolvlm(Path(name, "checkpoint")), Path(name, "folder"))
                model = foveal.load(folder)
                sources = [each[:VECTORS] for each in model.embed_pages(tqdm(pages, disable=None))]
                kept.parent.mkdir(parents=True, exist_ok=True)
                np.savez(kept, sources, *model.embed_queries(phrases))
        sources, *texts = np.load(kept).values()
        return cls(sources, texts)

    def page(self, number: int) -> Floats:
        """Its top, middle and bottom come from three sources. Each is shifted, and each vector jittered."""
        random = np.random.default_rng([1, number])
        parts = self.sources.reshape(len(self.sources), PARTS, -1, WIDTH)
        chosen = parts[random.integers(len(parts), size=PARTS), range(PARTS)]
        chosen += SHIFT * _directions(random, PARTS, 1) + NOISE * _directions(random, *chosen.shape[:2])
        return _unit(chosen.reshape(VECTORS, WIDTH))

    def queries(self, count: int, pages: int) -> Iterator[Floats]:
        """Each is some vectors of one page, turned by about 45 degrees."""
        random = np.random.default_rng(2)
        for number in random.integers(pages, size=count):
            picked = self.page(number)[random.choice(VECTORS, QUERY_VECTORS, replace=False)]
            yield _unit(picked + QUERY_NOISE * _directions(random, QUERY_VECTORS))


def _directions(random: np.random.Generator, *shape: int) -> Floats:
    return _unit(random.standard_normal((*shape, WIDTH), np.float32))


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
