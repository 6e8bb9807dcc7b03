"""A model in a forked child, and in a pickle."""

import copy
import json
import pickle
import subprocess
import sys

import pytest

import foveal

SCRIPT = """
import gc, json, multiprocessing, os, sys, threading
import foveal

def answer(model):
    return model.generate("Hello there", max_tokens=3, temperature=0).token_ids

def in_child(action):
    if not (pid := os.fork()):
        print(json.dumps(action()), flush=True)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def closed():
    model.close()
    gc.collect()
    return "closed"

def continued():
    try:
        return stream.answer.text
    except foveal.FovealError as error:
        return str(error)

model = foveal.load(sys.argv[1], threads=2)
print(json.dumps(answer(model)), flush=True)
stream, stop = model.stream("Unfinished", max_tokens=3), threading.Event()
in_child(continued)
busy = threading.Thread(target=lambda: [answer(model) for _ in iter(stop.is_set, True)])
busy.start()
in_child(lambda: answer(model))
in_child(lambda: answer(foveal.load(sys.argv[1], threads=2)))
in_child(closed)
stop.set()
busy.join()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps(pool.apply(answer, [model])))
"""


def test_a_child_can_use_load_and_close_a_model_that_its_parent_is_running(folder):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", SCRIPT, folder], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    parent, continued, used, loaded, closed, pickled = map(json.loads, result.stdout.splitlines())
    assert "before the process forked" in continued
    assert (used, loaded, closed, pickled) == (parent, parent, "closed", parent)


def test_an_accelerator_is_refused_after_a_fork(model):
    model._engine.graphs.devices = ["cuda"]
    model._engine.after_fork()
    with pytest.raises(foveal.FovealError, match=r"loaded on cuda before the process forked.*spawn"):
        model.generate("Hello")


def test_a_pickle_loads_the_same_model_with_the_same_options(llama, monkeypatch, tmp_path):
    monkeypatch.chdir(llama.parent)
    model = foveal.load(llama.name, precision="f32", context=50, token="secret-token")
    data = pickle.dumps(model)
    assert b"secret-token" not in data
    monkeypatch.chdir(tmp_path)
    again = pickle.loads(data)
    assert (again.logits("Hello") == model.logits("Hello")).all()
    with pytest.raises(foveal.ContextError, match="holds 50"):
        again.logits("Hello " * 60)
    assert copy.copy(model)._engine is model._engine


def test_a_pickle_refuses_other_weights_at_the_same_path(llama, vlm, tmp_path):
    data = pickle.dumps(foveal.load(foveal.export(llama, tmp_path / "model", precision="f32")))
    foveal.export(vlm, tmp_path / "model", precision="f32")
    with pytest.raises(foveal.ModelError, match="other weights"):
        pickle.loads(data)
