"""Documents to index, and what an index has stored of them."""

from foveal.retrieval.store import Store
from tests.support.checkpoints import noise


def write_documents(folder):
    """Seven pages."""
    (folder / "deep").mkdir(parents=True)
    noise(90, 120).save(folder / "report.PDF", "PDF", append_images=[noise(120, 90, 1), noise(99, 99, 2)])
    noise(80, 60, 3).save(folder / "deep" / "fax.tif", append_images=[noise(60, 80, 4)])
    noise(70, 70, 5).save(folder / "deep" / "scan", "PNG")
    noise(100, 50, 6).save(folder / "photo.jpg")
    noise(50, 50, 7).save(folder / ".hidden.png")
    (folder / "notes.txt").write_text("not a page")
    return folder


def stored(index):
    """Every row, and every file, in an order that does not depend on how they came."""
    store = Store(index)
    rows = store.columns("digest", "number", "codes", "vectors").to_pylist()
    return sorted(tuple(row.values()) for row in rows), store.files()
