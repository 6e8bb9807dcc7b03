"""What an update erases from an index's folder, and how much it writes there."""

import shutil

import numpy as np
import pytest

from foveal.media.files import digest_of
from foveal.retrieval.record import VectorRecord
from foveal.retrieval.search import Searcher
from foveal.retrieval.store import Page, Store
from foveal.retrieval.update import update
from tests.support.checkpoints import noise

RECORD = VectorRecord(
    model="",
    revision=None,
    identity="",
    precision="f32",
    width=128,
    prompts={"page": "", "before_query": "", "after_query": ""},
    inputs={},
    position_axes=1,
    dpi=1,
    detail="full",
    max_pixels=None,
    compact=False,
)


def vectors_of(digest, number=1):
    vectors = np.random.default_rng([int(digest, 16), number]).standard_normal((16, 128), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def page_of(digest, number=1):
    return Page.of(digest, number, vectors_of(digest, number), compact=False)


def embed(wanted):
    return [page_of(each.digest, each.number) for each in wanted]


def run_update(index, documents, embed=embed):
    store = Store(index)
    with store.alone():
        return update(store, [documents], {"pages": embed}, RECORD, drop_missing=False)


def traces_of(path):
    """Byte strings that give the file away."""
    page = page_of(digest := digest_of(path))
    return {
        "vectors": page.vectors[:64],
        "codes": page.codes[-64:],
        "hash": digest.encode(),
        "path": path.name.encode(),
    }


def found_in(index, traces):
    contents = [path.read_bytes() for path in index.rglob("*") if path.is_file()]
    return {name for name, trace in traces.items() if any(trace in each for each in contents)}


def assert_complete(index, documents):
    store, files = Store(index), {str(path): digest_of(path) for path in documents.iterdir()}
    rows = store.columns(*Page._fields).to_pylist()
    assert sorted(Page(**row) for row in rows) == sorted(map(page_of, files.values()))
    assert store.files() == files


@pytest.fixture
def documents(tmp_path):
    (folder := tmp_path / "documents").mkdir()
    for seed in range(70):
        noise(8, 8, seed).save(folder / f"{seed}.png")
    return folder


@pytest.fixture
def secret(documents):
    noise(8, 8, 99).save(path := documents / "merger plan.png")
    return path


@pytest.fixture
def index(documents, secret, tmp_path):
    run_update(folder := tmp_path / "index", documents)
    assert found_in(folder, traces_of(secret)) == {"vectors", "codes", "hash", "path"}
    return folder


@pytest.mark.parametrize("others_deleted", [0, 35, 70])
def test_a_deleted_file_is_erased_whatever_its_share(others_deleted, index, documents, secret):
    traces = traces_of(secret)
    for path in [secret, *(documents / f"{seed}.png" for seed in range(others_deleted))]:
        path.unlink()
    assert run_update(index, documents).dropped == others_deleted + 1
    assert found_in(index, traces) == set()
    assert_complete(index, documents)


def test_a_changed_file_is_erased_even_if_the_update_then_fails(index, documents, secret):
    traces = traces_of(secret)
    noise(8, 8, 100).save(secret)
    with pytest.raises(ZeroDivisionError):
        run_update(index, documents, lambda wanted: 1 / 0)
    assert found_in(index, traces) == {"path"}
    run_update(index, documents)
    assert_complete(index, documents)


def test_a_file_that_is_replaced_by_a_damaged_one_is_erased(index, documents, secret):
    traces = traces_of(secret)
    secret.write_bytes(b"no picture")
    assert len(run_update(index, documents).errors) == 1
    assert found_in(index, traces) == set()


def test_a_renamed_files_old_path_is_erased(index, documents, secret):
    traces = traces_of(secret)
    secret.rename(documents / "harmless.png")
    run_update(index, documents)
    assert found_in(index, traces) == {"vectors", "codes", "hash"}


@pytest.mark.parametrize("step", ["remove", "tidy"])
def test_an_update_that_was_stopped_is_finished_by_the_next(step, index, documents, secret, monkeypatch):
    """Stopped before `tidy`, the row is only marked as deleted. Foveal 0.1 left it so for good."""

    def stop(*arguments):
        raise KeyboardInterrupt

    traces = traces_of(secret)
    secret.unlink()
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Store, step, stop)
        run_update(index, documents)
    assert "vectors" in found_in(index, traces)
    run_update(index, documents)
    assert found_in(index, traces) == set()
    assert_complete(index, documents)


@pytest.mark.parametrize("name", [".tmpAb12Cd", None], ids=["half written", "written but not committed"])
def test_what_a_killed_writer_left_is_erased(name, index, documents, secret):
    """The files are those of a writer that was adding `secret`, under the names that LanceDB gives them."""
    traces, with_secret = traces_of(secret), index.rename(index.with_name("with secret"))
    secret.unlink()
    run_update(index, documents)
    for table in ("files.lance", "pages.lance"):
        for path in (with_secret / table / "data").iterdir():
            shutil.copyfile(path, index / table / "data" / (name or path.name))
    assert found_in(index, traces) == traces.keys()
    run_update(index, documents)
    assert found_in(index, traces) == set()
    assert_complete(index, documents)


def sizes(index):
    return {path: path.stat().st_size for path in index.rglob("*") if path.is_file()}


def test_an_update_with_nothing_to_do_writes_no_file(index, documents):
    before = sizes(index)
    run_update(index, documents)
    assert sizes(index) == before


def test_small_updates_write_little_and_leave_few_files(tmp_path):
    store, digests = Store(tmp_path), [f"{at:064x}" for at in range(1, 1081)]
    with store.alone(), store.changing(RECORD):
        store.set_files({digest: digest for digest in digests})
        for start in range(0, 1000, 125):
            store.add([page_of(digest) for digest in digests[start : start + 125]])
        store.tidy()
        for at, digest in enumerate(digests[1000:]):
            before = sizes(tmp_path)
            store.add([page_of(digest)])
            store.tidy()
            written = sum(size for path, size in sizes(tmp_path).items() if path not in before)
            assert written < sum(before.values()) * (0.07 if at else 0.002)  # 64 pages at most; at first one
    assert len(sizes(tmp_path)) < 25
    for digest in (digests[0], digests[1010], digests[-1]):
        assert Searcher(store).search(RECORD, vectors_of(digest), 1)[0].path == digest
