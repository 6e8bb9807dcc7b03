"""Writes checkpoints with random weights, which cost as much to run as trained ones."""

import base64
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.recipes import Recipe
from foveal.checkpoint.source import locate
from foveal.checkpoint.tensors import AssumedTensors
from foveal.compiler.graphs import sketch
from foveal.compiler.recipe import Recipe as FolderRecipe
from foveal.families.registry import family_of

_POOL = 1 << 24  # random values, from which each tensor takes runs at random places


def write_checkpoint(
    folder: Path, recipe: Recipe, layers: int | None = None, spell: Callable[[str], str] = str
) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(recipe.config(layers)))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe.processor))
    _write_text_files(folder, recipe)
    for name, text in recipe.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    checkpoint, tensors = locate(folder), AssumedTensors()
    sketch(family_of(checkpoint).read(checkpoint), tensors, FolderRecipe("f32"))
    shapes = {spell(name): shape for name, shape in tensors._taken.items()}
    (_write_pickles if recipe.pickled else _write_safetensors)(folder, shapes)
    return folder


def _write_text_files(folder: Path, recipe: Recipe) -> None:
    """A token for each byte, and a template that holds only the media and the text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*recipe.pads, "<|vision_start|>", "<|vision_end|>", *recipe.marks])
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "qwen.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(bytes([at])), at) for at in range(256))
    )
    (folder / "generation_config.json").write_text(json.dumps({"chat_format": "chatml"}))
    slots = recipe.slots or [f"<|vision_start|>{pad}<|vision_end|>" for pad in recipe.pads]
    by_kind = json.dumps(dict(zip(("image", "video"), slots, strict=True)))
    (folder / "chat_template.jinja").write_text(
        "{% for part in messages[-1].content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
        "{{ " + by_kind + "[part.type] }}{% endif %}{% endfor %}"
    )


def _write_safetensors(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """In bfloat16, a run at a time: the safetensors library would want them all in memory."""
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text, values = json.dumps(header).encode(), _Values()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            file.writelines(values.runs(name, shape))


def _write_pickles(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    import torch

    places, values = {name: f"pytorch_model-{at % 10}.bin" for at, name in enumerate(shapes)}, _Values()
    for shard in sorted(set(places.values())):
        tensors = {
            name: torch.frombuffer(bytearray().join(values.runs(name, shape)), dtype=torch.bfloat16).view(
                shape
            )
            for name, shape in shapes.items()
            if places[name] == shard
        }
        torch.save(tensors, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


class _Values:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._pool = (0.02 * self._random.standard_normal(_POOL, np.float32)).astype(ml_dtypes.bfloat16)

    def runs(self, name: str, shape: tuple[int, ...]) -> Iterator[bytes]:
        if not shape:  # a clamp's bound
            yield np.array(-10 if name.endswith("_min") else 10, ml_dtypes.bfloat16).tobytes()
            return
        if len(shape) == 1 and name.endswith(("weight", "scale", "scalar")):  # a gain
            yield np.ones(shape, ml_dtypes.bfloat16).tobytes()
            return
        for left in range(math.prod(shape), 0, -_POOL // 2):
            start = self._random.integers(_POOL // 2)
            yield self._pool[start : start + min(left, _POOL // 2)].tobytes()
