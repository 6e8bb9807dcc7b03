"""A temporary copy of a quantised checkpoint in floats, for a reference that cannot read its format."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from foveal.architecture import Naming
from foveal.checkpoint.quantised.listing import joined
from foveal.checkpoint.quantised.settings import CONFIG_KEYS, MODELOPT_CONFIG
from foveal.checkpoint.quantised.tensor import Quantised
from foveal.checkpoint.shards import list_tensors
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.stored import Stored, numpy_type
from foveal.errors import writing
from foveal.progress import log

_TEXT_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")


@contextmanager
def widened(checkpoint: Checkpoint, naming: Naming) -> Iterator[Checkpoint]:
    """The checkpoint itself if it is not quantised. An adapter stays apart, on top of the widened base."""
    if (settings := checkpoint.quantisation()) is None:
        yield checkpoint
        return
    base = checkpoint.layers()[-1]
    tensors = joined((each for each in list_tensors(base.shards()) if not naming.skips(each.name)), settings)
    checkpoint.adapter()  # downloads one that lies beside the weights
    with tempfile.TemporaryDirectory(prefix="foveal-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch)
        log.info("Widening the weights of %s to f32, in %s", base.name, root)
        with writing(f"a widened copy of {base.name} to {root} (set by TMPDIR)"):
            _copy_settings(base, root)
            _write_tensors(tensors, root / "model.safetensors")
        copy = replace(base, root=root, repository=None)
        yield replace(checkpoint, base=copy) if checkpoint.base else copy


def _copy_settings(base: Checkpoint, root: Path) -> None:
    for path in base.root.iterdir():
        wanted = path.suffix in _TEXT_FILES or path.name.startswith("adapter_model.")
        if (
            wanted
            and path.is_file()
            and path.name != MODELOPT_CONFIG
            and not path.name.endswith(".index.json")
        ):
            shutil.copyfile(path, root / path.name)
    config = base.json("config.json")
    for level in (config, config.get("text_config") or {}):
        for key in CONFIG_KEYS:
            level.pop(key, None)
    (root / "config.json").write_text(json.dumps(config))


def _write_tensors(tensors: Sequence[Stored | Quantised], path: Path) -> None:
    """A chunk at a time, where the safetensors library would want them all in memory."""
    header, end = {}, 0
    for tensor in tensors:
        dtype = tensor.dtype if isinstance(tensor, Stored) else "F32"
        offsets = [end, end := end + math.prod(tensor.shape) * numpy_type(dtype).itemsize]
        header[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            source = tensor if isinstance(tensor, Stored) else tensor.weight(tensor.shape)
            file.writelines(rows.tobytes() for rows in source.chunks())
