"""PyTorch's .bin files, read without torch and without running them."""

import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal.checkpoint.shards import list_tensors
from foveal.manifest import read_manifest
from tests.support.adapters import train
from tests.support.helpers import assert_refused, cli
from tests.support.pickles import as_pickle, rewritten
from tests.support.remote_checkpoints import write_pickles


def read(path):
    return {each.name: each.weight(each.shape).whole() for each in list_tensors([path])}


@given(
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    start=st.integers(0, 5),
    step=st.integers(1, 3),
    order=st.permutations([0, 1, 2]),
    protocol=st.sampled_from([2, 4]),
)
def test_views_of_a_shared_storage_read_as_torch_reads_them(
    tmp_path_factory, dtype, start, step, order, protocol
):
    whole = torch.arange(210.0).reshape(7, 6, 5).to(dtype)
    saved = {"whole": torch.nn.Parameter(whole), "view": whole[start:, ::step].permute(order)}
    saved["marked"] = torch.nn.Parameter(whole)
    saved["marked"].is_initialised = True  # as transformers marks its own
    torch.save(saved, path := tmp_path_factory.getbasetemp() / "views.bin", pickle_protocol=protocol)
    assert {name: each.tolist() for name, each in read(path).items()} == {
        name: each.tolist() for name, each in saved.items()
    }


def test_a_large_tensor_is_read_a_chunk_at_a_time(tmp_path):
    model = torch.nn.Linear(2048, 16384)
    torch.save(model.state_dict(), tmp_path / "large.bin")  # an OrderedDict with attributes
    tracemalloc.start()
    tensor = next(list_tensors([tmp_path / "large.bin"]))
    sums = [rows.sum(axis=1) for rows in tensor.weight((16384, 2048)).chunks()]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(np.concatenate(sums), model.weight.detach().numpy().sum(axis=1))
    assert peak < model.weight.nbytes / 4


@pytest.mark.parametrize("sharded", [False, True])
def test_it_is_the_same_model_as_from_safetensors(sharded, vlm, folder, tmp_path):
    checkpoint = as_pickle(vlm, tmp_path / "checkpoint")
    if sharded:
        write_pickles(checkpoint, torch.load(checkpoint / "pytorch_model.bin"))
        (checkpoint / "pytorch_model.bin").unlink()
    ours, theirs = (
        read_manifest(foveal.export(checkpoint, tmp_path / "out", precision="f32")),
        read_manifest(folder),
    )
    assert (ours.checksums, ours.fingerprint) == (theirs.checksums, theirs.fingerprint)


def test_an_adapter_can_be_a_pickle(llama, tmp_path):
    train(llama, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    pickled = as_pickle(adapter, tmp_path / "pickled", "adapter_model.safetensors", "adapter_model.bin")
    np.testing.assert_array_equal(*(foveal.load(each).logits("Hello") for each in (adapter, pickled)))


def test_an_adapter_beside_a_trainers_pickle_still_finds_its_base(llama, tmp_path):
    train(llama, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    expected = foveal.load(adapter).logits("Hello")
    torch.save({}, adapter / "pytorch_model.bin")
    np.testing.assert_array_equal(foveal.load(adapter).logits("Hello"), expected)


def test_a_changed_file_is_compiled_again(llama, tmp_path):
    checkpoint = as_pickle(llama, tmp_path / "checkpoint")
    before, tensors = foveal.load(checkpoint).logits("Hello"), torch.load(checkpoint / "pytorch_model.bin")
    torch.save({name: -each for name, each in tensors.items()}, checkpoint / "pytorch_model.bin")
    assert np.abs(foveal.load(checkpoint).logits("Hello") - before).max() > 0.1


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_code_is_refused_and_not_run(zipped, llama, tmp_path):
    checkpoint, mark = as_pickle(llama, tmp_path / "checkpoint"), tmp_path / "ran"
    path = checkpoint / "pytorch_model.bin"
    torch.save(torch.load(path) | {"extra": Touch(mark)}, path, _use_new_zipfile_serialization=zipped)
    assert_refused(cli("run", "Hello", "-m", checkpoint), "not tensor data" if zipped else "PyTorch 1.6")
    assert not mark.exists()
    torch.load(path, weights_only=False)
    assert mark.exists()


@pytest.mark.parametrize(
    "name",
    ["builtins\neval", "torch\nload", "torch.storage\n_load_from_bytes", "collections\nOrderedDict.fromkeys"],
)
def test_no_other_name_is_looked_up(name, tmp_path):
    torch.save({}, path := tmp_path / "named.bin")
    rewritten(path, "data.pkl", lambda _: f"c{name}\n.".encode())
    with pytest.raises(foveal.ModelError, match="not tensor data"):
        read(path)


DAMAGE = {
    "cut file": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "git-lfs pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "short storage": lambda path: rewritten(path, "data/0", lambda data: data[:-4]),
    "cut pickle": lambda path: rewritten(path, "data.pkl", lambda data: data[:-9]),
    "no tensors": lambda path: rewritten(path, "data.pkl", lambda _: pickle.dumps({"step": 3})),
    "big-endian": lambda path: rewritten(path, "byteorder", lambda _: b"big"),
    "compressed": lambda path: rewritten(path, "", bytes, zipfile.ZIP_DEFLATED),
    "integers": lambda path: torch.save({"weight": torch.ones(3, dtype=torch.int8)}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_read_rightly_is_refused(damage, tmp_path):
    torch.save({"weight": torch.ones(30, 30)}, path := tmp_path / "weights.bin")
    DAMAGE[damage](path)
    with pytest.raises(foveal.ModelError, match=r"weights\.bin|unquantised"):
        read(path)
