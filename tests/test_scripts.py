"""The scripts of a checkout, in a copy whose installations and programs are only recorded."""

import runpy
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.helpers import ROOT


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "hatch_build.py", "kernels/arm/tile.h", "benchmarks/figures.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "benchmarks" / "soak.py").write_text('if __name__ == "__main__": pass')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    recorded = SimpleNamespace(installed=[], started=None, pip_status=0)

    def call(command, **_):
        if "venv" in command:
            (tmp_path / command[-1]).mkdir(exist_ok=True)
        elif "--editable" in command:
            recorded.installed.append(command[-1])
            return recorded.pip_status
        return 0

    def launch(*arguments):
        """Returns the requirements that were installed."""
        recorded.installed = []
        with mock.patch.dict(sys.modules), mock.patch.dict("os.environ"), mock.patch("subprocess.call", call):
            script = runpy.run_path(str(tmp_path / "scripts" / "launch.py"))[arguments[0]]
            script.__globals__["_become"] = lambda _, name, rest: setattr(recorded, "started", [name, *rest])
            script(list(arguments[1:]))
        return recorded.installed

    recorded.launch = launch
    return recorded


@pytest.mark.parametrize(
    "changed", ["pyproject.toml", "hatch_build.py", "kernels/arm/tile.h", "kernels/new.h"]
)
def test_an_environment_is_installed_again_only_after_a_change(checkout, tmp_path, changed):
    assert checkout.launch("test") == [".[dev]"]
    (tmp_path / "kernels" / ".DS_Store").touch()
    assert checkout.launch("test") == []
    (tmp_path / changed).write_text("changed")
    assert checkout.launch("test", "-k", "exif") == [".[dev]"]
    assert checkout.started == ["pytest", "-k", "exif"]


def test_extras_are_added_when_needed_and_then_kept(checkout):
    assert checkout.launch("foveal") == ["."]
    assert checkout.launch("foveal", "run", "convert", "about --ray") == []
    assert checkout.launch("foveal", "search") == [".[index]"]
    assert checkout.launch("foveal", "convert", "--ray=local") == [".[convert,index,ray]"]
    assert checkout.launch("foveal", "run") == []


def test_a_failed_installation_starts_nothing_and_is_tried_again(checkout):
    checkout.pip_status = 3
    with pytest.raises(SystemExit, match="3"):
        checkout.launch("foveal")
    assert checkout.started is None
    checkout.pip_status = 0
    assert checkout.launch("foveal") == ["."]


@pytest.mark.parametrize(
    ("arguments", "started"),
    [(["soak", "-h"], ["benchmarks.soak", "-h"]), (["figures"], ["benchmarks.speed", "figures"])],
)
def test_the_first_argument_can_name_a_benchmark(checkout, arguments, started):
    checkout.launch("benchmark", *arguments)
    assert checkout.started == ["python", "-m", *started]
