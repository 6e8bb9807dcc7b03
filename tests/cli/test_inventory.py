"""`foveal list` and `foveal remove`, and completion in a shell."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import foveal
from foveal.compiler.inventory import entries
from tests.support.checkpoints import copy, edit_json
from tests.support.helpers import assert_refused, cli


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "내 집"))
    return tmp_path / "내 집"


def held():
    return sorted((each.model, each.precision, each.target) for each in entries())


def test_list_and_remove(home, llama, tmp_path):
    assert cli("list", "--json").stdout == "[]\n"
    first, second = (copy(llama, tmp_path / run / "a model") for run in ("first", "second"))
    for checkpoint, precision in ((first, "f32"), (first, "int8"), (second, "f32"), (llama, "f16")):
        foveal.load(checkpoint, precision=precision)
    own = foveal.export(llama, home / "models" / "exported by hand")

    listed = json.loads(cli("list", "--json").stdout)
    assert sorted(each["precision"] for each in listed) == ["f16", "f32", "f32", "int8"]
    assert all(each["bytes"] == sum(map(os.path.getsize, Path(each["path"]).iterdir())) for each in listed)
    assert cli("list").stdout.count("\na model ") == 3

    for wrong in (["a model", "absent"], [own], [".."], [""], [llama, "--precision", "int4"]):
        assert_refused(cli("remove", *wrong), "no compiled form")
    assert_refused(cli("remove"), "--all")
    assert cli("remove", first, "--precision", "f32").stdout.count("Removed") == 1
    assert held() == [("a model", "f32", "cpu"), ("a model", "int8", "cpu"), (llama.name, "f16", "cpu")]
    cli("remove", "a model")
    assert held() == [(llama.name, "f16", "cpu")]

    (next(entries()).path / "foveal.json").write_text("{")
    assert cli("remove", "--all").stdout.count("Removed") == 1
    assert list((home / "models").iterdir()) == [own]
    assert foveal.load(first).generate("Hello", max_tokens=1).token_ids


def test_a_directory_wins_over_a_name_and_need_not_exist(home, llama, tmp_path):
    first, second = (copy(llama, tmp_path / run / "final") for run in ("first", "second"))
    for checkpoint in (first, second):
        foveal.load(checkpoint)
    assert_refused(cli("remove", "", cwd=first), "no compiled form")
    assert cli("remove", "final", cwd=first.parent).stdout.count("Removed") == 1
    shutil.rmtree(second)
    assert cli("remove", second).stdout.count("Removed") == 1


def test_what_an_accelerator_made_goes_too(home, llama, tmp_path):
    shapes = {"context_buckets": 64, "batch_sizes": 1, "prefill_chunk": 8}
    foveal.load(
        folder := foveal.export(llama, tmp_path / "fixed", target="static", **shapes), device="openvino"
    )
    assert held() == [(llama.name, "int8", "openvino")]
    cli("remove", llama.name)
    assert (list((home / "devices").iterdir()), folder.is_dir()) == ([], True)


def test_bash_completes_commands_flags_choices_and_models(home, llama):
    foveal.load(llama)
    edit_json(next(entries()).path / "foveal.json", source="owner/name")
    script = "foveal --show-completion >completion; source completion\n"
    for line in ("rem", "run --pag", "run --precision in", "run -m ow", "remove o"):
        script += f"COMP_WORDS=(foveal {line}); COMP_CWORD={len(line.split())}; _foveal_completion foveal\n"
        script += "echo ${COMPREPLY[*]}\n"
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = subprocess.run(
        ["bash", "-c", script], env=os.environ | path, cwd=home, capture_output=True, text=True
    )
    assert shell.stdout.splitlines() == ["remove", "--pages", "int8 int4", *["owner/name"] * 2], shell.stderr
