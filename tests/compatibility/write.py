"""Writes what users store, as this version does: python -m tests.compatibility.write NAME"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import foveal
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.store import Store
from tests.support.checkpoints import edit_json, noise, vision_checkpoint
from tests.support.embedding_checkpoints import embedding_checkpoint
from tests.support.films import write_film
from tests.support.gemma_checkpoints import SMALL, gemma_checkpoint
from tests.support.page_models import text_pdf
from tests.support.quantised_checkpoints import awq, quantise
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.qwen_checkpoints import qwen_checkpoint
from tests.support.retriever_checkpoints import engine_layout

STORED = Path(__file__).parent / "stored"
PROMPT, QUERY = "What is in this picture?", "a cat"
CONVERTING = {"detail": "low", "context": 256}
# An earlier release did not store all of these.
LATER_FOLDERS = {"recurrent": "recurrent layers", "windowed": "windows", "kept": "a checkpoint's own codes"}
INDEXES = {"index": "retriever", "compact": "retriever", "pooled": "embedding"}


def results(stored):
    """A later release must get these from the same files."""
    pages, found = stored / "pages.tif", {}
    for name in ("folder", "static"):
        with foveal.load(stored / name) as model:
            found[f"{name} pages"] = model.logits(PROMPT, [pages], detail="low")
            found[f"{name} encoded"] = model.logits(PROMPT, sorted(stored.glob("*.safetensors")))
    for name, part in LATER_FOLDERS.items():
        if (stored / name).is_dir():
            with foveal.load(stored / name) as model:
                found[f"folder with {part}"] = model.logits(PROMPT, [pages], detail="low")
    for name, retriever in INDEXES.items():
        if (stored / name).is_dir():
            with foveal.Index(stored / name, stored / retriever) as index:
                found[name] = np.array([(hit.page, hit.score) for hit in index.search(QUERY)])
    return found


def write(stored, scratch):
    checkpoint = vision_checkpoint(scratch / "vlm")
    foveal.export(checkpoint, stored / "folder", precision="int8")
    shapes = {"context_buckets": 256, "batch_sizes": 1, "prefill_chunk": 32}
    foveal.export(checkpoint, stored / "static", precision="f16", target="static", **shapes)
    foveal.export(engine_layout(checkpoint, scratch / "col"), stored / "retriever", precision="f16")
    foveal.export(qwen3_5_checkpoint(scratch / "qwen3_5"), stored / "recurrent", precision="int8")
    foveal.export(gemma_checkpoint(scratch / "gemma", SMALL), stored / "windowed", precision="int8")
    foveal.export(quantise(checkpoint, scratch, awq(32))[0], stored / "kept", precision="int8")
    embedding = embedding_checkpoint(qwen_checkpoint(scratch / "qwen3_vl", "qwen3_vl"), scratch / "embedding")
    foveal.export(embedding, stored / "embedding", precision="f16")

    noise(30, 40).save(pages := stored / "pages.tif", append_images=[noise(40, 30, 1), noise(30, 30, 2)])
    with foveal.load(stored / "folder") as model:
        model.encode(noise(40, 30), detail="low").save(stored / "picture.safetensors")
        model.encode(write_film(scratch / "film.mp4", 20)).save(stored / "video.safetensors")

    for name, retriever in INDEXES.items():
        with foveal.Index(stored / name, stored / retriever) as index:
            index.update([pages], compact=name == "compact", detail="low")
        as_if_from_another_machine(stored / name)
    write_text_indexes_and_conversion(stored, scratch)
    np.savez(stored / "results.npz", **results(stored))


def write_text_indexes_and_conversion(stored, scratch):
    (scratch / "words.pdf").write_bytes(text_pdf("Pears and plums", "Invoice INV-0042"))
    for name, retriever in (("text", None), ("hybrid", stored / "retriever")):
        with foveal.Index(stored / name, retriever) as index:
            index.update([scratch / "words.pdf"], detail="low", text=True)
        as_if_from_another_machine(stored / name)

    foveal.convert(stored / "pages.tif", stored / "converted", model=stored / "folder", **CONVERTING)
    with closing(
        sqlite3.connect(stored / "converted/.foveal/conversions.sqlite", isolation_level=None)
    ) as ledger:
        ledger.execute("UPDATE outputs SET source = ?", [b"../../documents/pages.tif"])
        ledger.execute("VACUUM")


def as_if_from_another_machine(index):
    store = Store(index)
    store.set_files({f"/documents/{Path(path).name}": digest for path, digest in store.files().items()})
    store.tidy()
    if isinstance(store.record(), VectorRecord):
        edit_json(index / "index.json", model="/models/retriever")


if __name__ == "__main__":
    (new := STORED.resolve() / sys.argv[1]).mkdir(parents=True)  # an earlier one is never written again
    with tempfile.TemporaryDirectory() as scratch:
        write(new, Path(scratch))
