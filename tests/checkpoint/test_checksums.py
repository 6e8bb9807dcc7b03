"""A damaged file never runs, and a sound one is hashed only once."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import foveal
from foveal import checksums
from foveal.cli.main import app
from foveal.manifest import read_manifest
from tests.support.checkpoints import copy, edit_json

WEIGHTS = "vision.onnx.data"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def own(folder, tmp_path):
    return copy(folder, tmp_path / "own")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are hashed from now on."""
    names, file_digest = [], hashlib.file_digest

    def counted(file, algorithm):
        names.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    return names


def flip(path):
    """Change one bit in place, and put the time of modification back. A second call repairs the file."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def stop_the_file_systems_clock(monkeypatch, at_ns):
    stat = Path.stat

    def stopped(path, **options):
        times = dict.fromkeys(["st_atime_ns", "st_mtime_ns", "st_ctime_ns"], at_ns)
        return os.stat_result(stat(path, **options), times)

    monkeypatch.setattr(Path, "stat", stopped)


def test_one_changed_bit_in_any_file_is_refused_by_name(own):
    foveal.load(own)
    for name in read_manifest(own).files:
        flip(own / name)
        for _ in range(2):
            with pytest.raises(foveal.ModelError, match=f"{name} is damaged.*SHA-256"):
                foveal.load(own)
        flip(own / name)
    assert foveal.load(own).generate("Hello", max_tokens=1).token_ids


def test_inspect_refuses_what_run_refuses(own):
    flip(own / WEIGHTS)
    run, inspect = (
        CliRunner().invoke(app, [*words, str(own)]) for words in (["run", "Hi", "-m"], ["inspect"])
    )
    assert WEIGHTS in str(run.exception) == str(inspect.exception)


def test_a_file_is_hashed_at_its_first_load_and_after_each_change(own, hashed):
    foveal.load(own)
    assert hashed == list(read_manifest(own).files)
    for change, expected in (
        (lambda path: None, []),
        (Path.touch, [WEIGHTS]),
        (lambda path: shutil.copy2(path, own / "twin").replace(path), [WEIGHTS]),
    ):
        hashed.clear()
        change(own / WEIGHTS)
        foveal.load(own)
        foveal.load(own)
        assert hashed == expected


def test_a_fresh_export_or_compile_is_not_hashed_again(llama, tmp_path, hashed):
    foveal.load(exported := foveal.export(llama, tmp_path / "out"))
    foveal.load(llama)
    foveal.load(llama)
    assert hashed == 2 * list(read_manifest(exported).files)


def test_a_changed_manifest_is_compared_with_the_files_again(own):
    foveal.load(own)
    edit_json(own / "foveal.json", checksums=read_manifest(own).checksums | {WEIGHTS: "0" * 64})
    with pytest.raises(foveal.ModelError, match=WEIGHTS):
        foveal.load(own)


def test_a_write_within_the_tick_of_a_coarse_clock_is_noticed(own, monkeypatch):
    second = time.time_ns() // 10**9 * 10**9
    stop_the_file_systems_clock(monkeypatch, second)
    monkeypatch.setattr(time, "time_ns", lambda: second + 15 * 10**8)
    foveal.load(own)
    flip(own / WEIGHTS)
    with pytest.raises(foveal.ModelError, match=WEIGHTS):
        foveal.load(own)


def test_a_write_within_the_tick_of_a_fine_clock_is_noticed(own, monkeypatch):
    now = time.time_ns() | 1
    stop_the_file_systems_clock(monkeypatch, now)
    monkeypatch.setattr(time, "time_ns", lambda: now)
    monkeypatch.setattr(time, "sleep", lambda seconds: flip(own / WEIGHTS))
    assert checksums.changed_files(own, {WEIGHTS: read_manifest(own).checksums[WEIGHTS]}) == [WEIGHTS]


def test_verify_finds_damage_that_left_no_trace_and_then_a_load_refuses_it(own, monkeypatch):
    stop_the_file_systems_clock(monkeypatch, 10**18)
    foveal.load(own)
    flip(own / WEIGHTS)
    foveal.load(own)
    result = CliRunner().invoke(app, ["verify", str(own), "--json"])
    (stage,) = json.loads(result.stdout)["stages"]
    assert (result.exit_code, stage["name"], stage["case"]) == (1, "files", WEIGHTS)
    with pytest.raises(foveal.ModelError, match=WEIGHTS):
        foveal.load(own)


def test_an_unwritable_home_stops_no_load_and_no_check(own, home, hashed, caplog):
    home.write_text("a file, under which not even root can write")
    caplog.set_level("INFO", "foveal")
    foveal.load(own)
    assert hashed == list(read_manifest(own).files)
    assert caplog.text.count("hashed at each start") == 1
    flip(own / WEIGHTS)
    with pytest.raises(foveal.ModelError, match=WEIGHTS):
        foveal.load(own)


@pytest.mark.parametrize("content", ['{"vision.on', "7", '{"vision.onnx": 1}', '{"vision.onnx": [[], {}]}'])
def test_a_damaged_record_only_costs_a_new_check(content, own, home, hashed):
    foveal.load(own)
    (record,) = (home / "checked").iterdir()
    record.write_text(content)
    foveal.load(own)
    assert hashed == 2 * list(read_manifest(own).files)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("decoder.onnx.data", flip),
        ("tokenizer.json", Path.unlink),
        ("decoder.onnx", lambda path: os.truncate(path, 100)),
        ("foveal.json", Path.unlink),
        ("foveal.json", lambda path: os.truncate(path, 100)),
    ],
)
def test_a_damaged_cached_folder_is_compiled_again(name, damage, llama, home, caplog):
    before = foveal.load(llama, precision="f32").logits("Hello")
    (cached,) = (home / "models").iterdir()
    damage(cached / name)
    np.testing.assert_array_equal(foveal.load(llama, precision="f32").logits("Hello"), before)
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert str(cached / name) in warning and "compiled again" in warning


def test_what_an_accelerator_compiled_is_checked_in_the_same_way(llama, tmp_path, home, hashed, caplog):
    shapes = {"context_buckets": 64, "batch_sizes": 1, "prefill_chunk": 8}
    fixed = foveal.export(llama, tmp_path / "fixed", target="static", precision="f32", **shapes)

    def logits():
        hashed.clear()
        return foveal.load(fixed, device="openvino").logits("Hello")

    before = logits()
    np.testing.assert_array_equal(logits(), before)
    assert hashed == []
    flip(blob := next(home.glob("devices/*/decoder.prefill.64/compiled.blob")))
    np.testing.assert_array_equal(logits(), before)
    assert f"{blob} is damaged" in caplog.text

    record = blob.with_name("trial.json")  # as it was written before the weights were checked
    record.write_text(json.dumps(json.loads(record.read_text())[:2]))
    logits()
    assert hashed == [blob.name]
