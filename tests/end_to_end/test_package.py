"""Foveal, installed in an empty environment outside the checkout, runs the documented examples."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from foveal.options import DEFAULT_MODEL
from foveal.runtime import kernels
from tests.support.helpers import ROOT

README = (ROOT / "README.md").read_text("utf-8")
PAGES = (README, *((ROOT / "docs" / name).read_text("utf-8") for name in ("python.md", "media.md")))
PROGRAMS = [re.search(r"```python\n(import foveal\n.*?)```", page, re.DOTALL)[1] for page in PAGES]
FIRST_COMMAND, FIRST_ANSWER = re.search(r"^\$ scripts/foveal (.*)\n(.*)", README, re.MULTILINE).groups()
SCHEMA_COMMAND, SCHEMA_ANSWER = re.search(
    r"^\$ scripts/foveal (.*--schema.*)\n(.*)", README, re.MULTILINE
).groups()
# The build compiles and links each library in a directory of its own, and moves it up. The editable install
# has already made the libraries with the same hook, so this compiler copies each where it exists.
REUSING_COMPILER = """#!/bin/sh
for output; do :; done
name=$(basename "$output"); name=${name#kernels-}
cp "$(dirname "$output")/../kernels-${name%%.*}.so" "$output" 2>/dev/null || exec %s "$@"
"""


class Environment:
    """A virtual environment that holds nothing, not even pip."""

    def __init__(self, folder):
        self.folder, self.python = folder / "env", folder / "env" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder], check=True)

    def run(self, *command, cwd=None, **variables):
        # Bytecode is kept, or every command would compile NumPy and the rest again.
        env = os.environ | {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""} | variables
        cwd = cwd or self.folder.parent
        return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    def install(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", *arguments)

    def foveal(self, command, cwd):
        return self.run(self.python.with_name("foveal"), *shlex.split(command), cwd=cwd)


def assert_light_and_complete(environment):
    packages = {path.name.split("-")[0] for path in environment.folder.glob("lib/*/*/*.dist-info")}
    assert packages & {"foveal", "torch", "transformers"} == {"foveal"}
    size = sum(path.lstat().st_size for path in environment.folder.rglob("*"))
    print(f"The environment takes {size / 1e6:.0f} MB.")
    assert size < 600e6
    page = {path.name for path in environment.folder.glob("lib/*/*/foveal/server/page/*")}
    assert page == {path.name for path in (ROOT / "src" / "foveal" / "server" / "page").iterdir()}
    program = "from foveal.runtime import kernels; print(*kernels.runnable())"
    assert environment.run(environment.python, "-c", program).split() == kernels.runnable()


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    environment = Environment(folder := tmp_path_factory.mktemp("wheel"))
    (compiler := folder / "compiler").write_text(REUSING_COMPILER % (os.environ.get("CXX") or "c++"))
    compiler.chmod(0o755)
    environment.run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, CXX=str(compiler))
    environment.install("--no-compile", *folder.glob("foveal-*.whl"))
    return environment


@pytest.fixture
def desk(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "desk" / "examples")
    return tmp_path / "desk"


def test_the_wheel_has_the_kernels_and_needs_no_torch(from_wheel):
    assert_light_and_complete(from_wheel)


def test_the_wheel_runs_the_first_command_on_the_real_model(from_wheel, desk):
    assert "7" in FIRST_ANSWER
    assert "7" in from_wheel.foveal(f"{FIRST_COMMAND} --detail low", desk)  # one tile in place of 13


def test_the_wheel_has_all_that_the_other_examples_need(from_wheel, desk, vlm):
    shutil.copytree(vlm, desk / DEFAULT_MODEL)  # a directory is found before a hub id of the same name
    assert from_wheel.foveal(f"{SCHEMA_COMMAND} --max-tokens 8", desk).startswith("{")
    assert from_wheel.run(from_wheel.python, "-c", "\n".join(PROGRAMS), cwd=desk)


@pytest.mark.proof
def test_an_installation_from_git_gives_every_documented_answer(desk, tmp_path):
    """This installs the last commit, and compiles the kernels and the bytecode, as pip does for a user."""
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.resolve().as_uri()}")
    assert_light_and_complete(environment)
    assert "7" in environment.foveal(FIRST_COMMAND, desk)
    receipt = json.loads(environment.foveal(SCHEMA_COMMAND, desk))
    assert receipt.keys() == json.loads(SCHEMA_ANSWER).keys() and receipt["total"] == 9.8
    for program in PROGRAMS:
        assert "bakery" in environment.run(environment.python, "-c", program, cwd=desk).lower()
