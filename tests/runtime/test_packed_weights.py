"""The cache of packed weights: that it is used, and that it never gives weights other than the folder's."""

import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import foveal
from foveal.packed_folders import packed_folder
from foveal.runtime import host, kernels, packed
from tests.support.checkpoints import copy, edit_tensors
from tests.support.helpers import cli

pytestmark = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")


@pytest.fixture
def folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "home"))
    return foveal.export(llama, tmp_path / "folder")


def logits(model):
    return model._forced("Hello there", [], {}, [5, 6, 7])


def loaded_logits(folder):
    with foveal.load(folder) as model:
        return logits(model)


def packed_file(folder):
    (file,) = packed_folder(folder).glob("*.bin")
    return file


def test_a_second_load_maps_what_the_first_packed(folder):
    first = loaded_logits(folder)
    written = packed_file(folder).stat()
    with foveal.load(folder) as model:
        assert np.array_equal(logits(model), first)
        resident = {each.path: each.rss for each in psutil.Process().memory_maps()}
    assert resident[str(packed_file(folder))] > written.st_size / 2
    assert packed_file(folder).stat().st_mtime_ns == written.st_mtime_ns
    assert str(packed_file(folder)) not in {each.path for each in psutil.Process().memory_maps()}


@pytest.mark.parametrize("damage", ["bytes", "length", "record", "no record"])
def test_a_damaged_cache_is_packed_again(damage, folder):
    first = loaded_logits(folder)
    file = packed_file(folder)
    whole, before, record = file.read_bytes(), file.stat(), file.with_suffix(".json")
    if damage in ("bytes", "length"):
        file.write_bytes(bytes(len(whole)) if damage == "bytes" else whole[:100])
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        record.write_text("[") if damage == "record" else record.unlink()
    assert np.array_equal(loaded_logits(folder), first)
    assert file.read_bytes() == whole


@pytest.fixture
def negated(llama, tmp_path):
    """A checkpoint with the same names and shapes, and other weights."""

    def negate(tensors):
        for name in [name for name in tensors if "down_proj" in name]:
            tensors[name] = -tensors[name]

    edit_tensors(other := copy(llama, tmp_path / "other"), negate)
    return other


def test_other_weights_in_the_same_place_are_packed_again(folder, negated, tmp_path):
    first = loaded_logits(folder)
    foveal.export(negated, folder)
    assert not np.array_equal(loaded_logits(folder), first)
    assert np.array_equal(loaded_logits(folder), loaded_logits(foveal.export(negated, tmp_path / "fresh")))


def test_a_folder_that_is_replaced_while_it_opens_does_not_spoil_the_cache(
    folder, negated, tmp_path, monkeypatch
):
    def replaced_meanwhile(*arguments):
        opened = opened_for(*arguments)
        monkeypatch.setattr(packed, "opened_for", opened_for)
        foveal.export(negated, folder)
        return opened

    opened_for = packed.opened_for
    monkeypatch.setattr(packed, "opened_for", replaced_meanwhile)
    foveal.load(folder).close()
    assert np.array_equal(loaded_logits(folder), loaded_logits(foveal.export(negated, tmp_path / "fresh")))


def test_another_precision_in_the_same_place_leaves_no_old_copy(folder, llama):
    loaded_logits(folder)
    old = packed_file(folder)
    loaded_logits(foveal.export(llama, folder, precision="int4"))
    assert packed_file(folder) != old


def test_mapped_weights_do_not_count_as_free_memory(folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 30))
    monkeypatch.setattr(host, "_needed", type(host._needed)())  # other tests' models are still loaded
    with foveal.load(folder), foveal.load(folder):
        assert host.available_bytes() == (1 << 30) - packed_file(folder).stat().st_size


def test_loads_at_the_same_time_agree(folder):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(loaded_logits, [folder] * 4))
    assert np.array_equal(results, [loaded_logits(folder)] * 4)


def test_without_a_home_to_write_to_it_packs_in_memory_and_says_so(folder, tmp_path, monkeypatch, caplog):
    first = loaded_logits(folder)
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "file" / "home"))
    with caplog.at_level(logging.INFO, "foveal"):
        assert np.array_equal(loaded_logits(folder), first)
    assert "packed in memory" in caplog.text


def test_the_copy_of_a_deleted_folder_goes_when_another_is_packed(folder, tmp_path):
    kept = copy(folder, tmp_path / "kept")
    for each in (folder, kept):
        loaded_logits(each)
    shutil.move(folder, moved := tmp_path / "moved")
    loaded_logits(moved)
    assert [packed_folder(each).exists() for each in (folder, kept, moved)] == [False, True, True]


def test_list_counts_it_and_remove_deletes_it(folder, llama, tmp_path):
    loaded_logits(folder), loaded_logits(llama)
    (entry,) = json.loads(cli("list", "--json").stdout)
    (compiled,) = (tmp_path / "home" / "models").glob("*/")
    assert entry["packed_bytes"] >= packed_file(compiled).stat().st_size > 0
    cli("remove", llama)
    assert (packed_folder(compiled).exists(), packed_folder(folder).exists()) == (False, True)
    cli("remove", "--all")
    assert not packed_folder(folder).exists()
