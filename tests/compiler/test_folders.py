"""A folder is whole or absent."""

import errno
import itertools
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foveal
from foveal.compiler.staging import staged
from foveal.graph.builder import Graph
from foveal.graph.data import Pending, Place, writing_all
from tests.support.checkpoints import copy, edit_json
from tests.support.helpers import assert_refused, cli_process

KILLED_EXPORT = """
import os, signal, sys, foveal
from foveal.graph.builder import Graph
Graph.save = lambda self: os.kill(os.getpid(), signal.SIGKILL)
foveal.export(*sys.argv[1:])
"""


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_a_folder_stands_alone_and_can_be_moved(vlm, model, tmp_path):
    checkpoint = copy(vlm, tmp_path / "checkpoint")
    moved = foveal.export(checkpoint, tmp_path / "a", precision="f32").rename(tmp_path / "모델 b")
    shutil.rmtree(checkpoint)
    np.testing.assert_array_equal(foveal.load(moved).logits("Hello"), model.logits("Hello"))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in moved.iterdir())


def test_a_killed_export_leaves_nothing_that_loads_and_the_next_clears_up(llama, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, llama, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert names(tmp_path) and not list(tmp_path.rglob("foveal.json")) and not (tmp_path / "out").exists()
    foveal.export(llama, tmp_path / "out")
    assert names(tmp_path) == ["out"]


def test_an_export_leaves_another_that_is_under_way_alone(llama, tmp_path):
    with staged(tmp_path / "out") as draft:
        (draft / "mine").write_text("later")
        foveal.export(llama, tmp_path / "out")
    assert names(tmp_path) == ["out"]
    assert names(tmp_path / "out") == ["mine"]


def test_processes_that_export_or_compile_at_once(llama, tmp_path):
    commands = [("export", llama, "-o", tmp_path / "out", "--precision", each) for each in ("f32", "int4")]
    commands += [("run", "Hello", "-m", llama, "--max-tokens", 4)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda each: cli_process(*each, env={"FOVEAL_HOME": str(tmp_path / "home")}), commands)
        )
    assert [result.returncode for result in results] == [0] * 4, [result.stderr for result in results]
    assert sum("Compiling" in result.stderr for result in results[2:]) == 1
    assert len(foveal.load(tmp_path / "out").generate("Hello", max_tokens=4).token_ids) == 4


def test_a_full_disk_keeps_the_earlier_export(llama, tmp_path, monkeypatch):
    before = foveal.load(foveal.export(llama, tmp_path / "out")).logits("Hello")

    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Graph, "save", full)
    with pytest.raises(foveal.FovealError, match="the disk is full"):
        foveal.export(llama, tmp_path / "out", precision="f32")
    assert names(tmp_path) == ["out"]
    np.testing.assert_array_equal(foveal.load(tmp_path / "out").logits("Hello"), before)


def test_a_write_that_the_system_refuses(llama, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert_refused(cli_process("export", llama, "-o", tmp_path / "out", preexec_fn=limit), "Cannot write")
    assert names(tmp_path) == []


def test_files_that_foveal_did_not_write_are_never_replaced(llama, tmp_path):
    (foveal.export(llama, tmp_path / "out") / "notes.txt").write_text("mine")
    for place in (tmp_path / "out", tmp_path / "out" / "notes.txt", tmp_path):
        with pytest.raises(foveal.FovealError, match="Choose"):
            foveal.export(llama, place)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "vision.onnx").unlink(), "vision.onnx is missing"),
        (lambda folder: (folder / "decoder.onnx.data").write_bytes(b"cut"), "decoder.onnx.data"),
        (
            lambda folder: (file := folder / "chat_template.jinja").write_bytes(
                b"\xff" * file.stat().st_size
            ),
            "jinja",
        ),
        (lambda folder: (folder / "foveal.json").write_text("{"), "damaged"),
        (lambda folder: edit_json(folder / "foveal.json", decoder=...), "decoder is missing"),
        (lambda folder: edit_json(folder / "foveal.json", format=99), "Upgrade Foveal"),
    ],
)
def test_a_damaged_or_newer_folder(damage, message, folder, tmp_path):
    damage(damaged := copy(folder, tmp_path / "copy"))
    with pytest.raises(foveal.ModelError, match=message):
        foveal.load(damaged)


@pytest.mark.parametrize("choice", [{"precision": "int8"}, {"device": "cuda"}])
def test_a_folder_is_never_run_as_something_else(choice, folder):
    with pytest.raises(foveal.ModelError, match="was compiled for"):
        foveal.load(folder, **choice)


def test_a_failed_write_stops_the_other_threads(tmp_path):
    def failing():
        raise OSError("the disk is full")
        yield

    def pending(chunks):
        return Pending(tmp_path / "data", [Place("weight", (1,), np.dtype(np.int8), 0)], chunks)

    endless = itertools.repeat([np.zeros(0, np.int8)])
    with pytest.raises(OSError, match="is full"), writing_all([pending(failing()), pending(endless)], int):
        pass
