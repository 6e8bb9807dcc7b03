"""Foveal, installed in an empty environment outside the checkout, runs the documented examples."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from foveal.runtime import kernels
from tests.support.helpers import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.proof)])
def test_an_installation_runs_the_main_job_without_torch(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run(sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / "bin" / "python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *tmp_path.glob("foveal-*.whl"))
    else:  # of the last commit, and with bytecode, as pip does it for a user
        run(python, "-m", "pip", "install", "--quiet", f"git+{ROOT.resolve().as_uri()}")
    assert not re.search(r"^(torch|transformers)\b", run(python, "-m", "pip", "freeze"), re.MULTILINE)
    size = sum(path.lstat().st_size for path in (tmp_path / "env").rglob("*"))
    print(f"The environment from {source} takes {size / 1e6:.0f} MB.")
    assert size < 600e6
    builds = run(python, "-c", "from foveal.runtime import kernels; print(*kernels.runnable())")
    assert builds.split() == kernels.runnable()

    command, answer = re.search(r"^\$ scripts/foveal (.*)\n(.*)", README, re.MULTILINE).groups()
    assert "7" in answer
    assert "7" in run(python.with_name("foveal"), *shlex.split(command))
    command, answer = re.search(r"^\$ scripts/foveal (.*--schema.*)\n(.*)", README, re.MULTILINE).groups()
    read = json.loads(run(python.with_name("foveal"), *shlex.split(command)))
    assert read.keys() == json.loads(answer).keys() and read["total"] == 9.8
    for page in (README, *((ROOT / "docs" / name).read_text("utf-8") for name in ("usage.md", "media.md"))):
        example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
        assert "bakery" in run(python, "-c", example).lower()
