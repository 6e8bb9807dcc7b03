"""`--base` reaches every command, and an index finds its base again."""

import json

import pytest
import typer
from typer.testing import CliRunner

import foveal
from foveal.cli.main import app
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.remote_checkpoints import write_adapter
from tests.support.retriever_checkpoints import engine_adapter


def without_its_base(adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/home/trainer/base")
    return adapter


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def page(tmp_path):
    noise(60, 60).save(tmp_path / "page.png")
    return tmp_path / "page.png"


def test_every_command_that_reads_a_checkpoint_has_the_flag():
    for name, each in typer.main.get_command(app).commands.items():
        flags = {parameter.name for parameter in each.params}
        assert ("base" in flags) == ("offline" in flags), name


def test_run_inspect_and_export(llama, tmp_path):
    write_adapter(adapter := tmp_path / "adapter", llama, "model.layers.0.self_attn.q_proj", 64, 64)
    ask = ("run", "Hello", "--max-tokens", 4, "-m")
    expected = command(*ask, adapter).stdout
    without_its_base(adapter)
    assert "--base" in str(command("inspect", adapter).exception)
    out = tmp_path / "out"
    assert command("export", adapter, "-o", out, "--base", llama).exit_code == 0
    for model in ([adapter, "--base", llama], [out]):
        assert command(*ask, *model).stdout == expected != ""
        assert json.loads(command("inspect", *model, "--json").stdout)["base"] == llama.name
    assert "already compiled" in str(command("inspect", out, "--base", llama).exception)


@pytest.mark.parametrize("loaded", [False, True])
def test_an_index_finds_its_base_again(loaded, retriever, page, tmp_path, monkeypatch):
    base, folder = copy(retriever(), tmp_path / "base"), tmp_path / "index"
    adapter = without_its_base(engine_adapter(base, tmp_path / "adapter")[0])
    with monkeypatch.context() as there:
        there.chdir(tmp_path)
        if loaded:
            foveal.Index(folder, foveal.load(adapter, base="base")).update([page])
        else:
            assert command("index", folder, page, "-m", adapter, "--base", "base").exit_code == 0
    assert str(page) in command("search", folder, "noise").stdout
    with monkeypatch.context() as there:
        there.chdir(tmp_path)
        assert command("index", folder, page, "-m", "adapter").exit_code == 0
    moved = base.rename(tmp_path / "moved")
    assert "--base" in str(command("search", folder, "noise").exception)
    assert str(page) in command("search", folder, "noise", "--base", moved).stdout


def test_an_index_from_before_the_caps_on_videos_takes_the_same_model(retriever, page, tmp_path):
    foveal.Index(folder := tmp_path / "index", retriever()).update([page])
    inputs = json.loads((folder / "index.json").read_text())["inputs"]
    del inputs["video"]["limit_is_stated"]
    edit_json(folder / "index.json", inputs=inputs, base=...)
    assert [hit.path for hit in foveal.Index(folder).search("noise")] == [str(page)]
