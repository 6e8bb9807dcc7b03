"""The trial that chooses among builds of the kernels that were never timed on real hardware."""

import ctypes
import json
import shutil
import subprocess

import pytest

from foveal.runtime import kernel_trials, kernels
from tests.support.helpers import cli
from tests.support.kernel_builds import every_build, library

SOURCE = """
#include <unistd.h>
extern "C" int run_trial(long) {{ usleep({delay}); return {is_right}; }}
extern "C" int has_amx() {{ return 1; }}
extern "C" int has_avx512() {{ return 1; }}
"""


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Installs two builds, of which the first is 'quick', 'slow' or 'wrong'."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FOVEAL_KERNELS", raising=False)
    monkeypatch.setattr(kernels, "library", lambda name: tmp_path / f"{name}.so")

    def install(first):
        delays = {"amx": 0, "avx512": 40_000} if first != "slow" else {"amx": 40_000, "avx512": 0}
        for name, delay in delays.items():
            source = SOURCE.format(delay=delay, is_right=int((name, first) != ("amx", "wrong")))
            command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", kernels.library(name)]
            subprocess.run(command, input=source, text=True, check=True)
        shutil.copy(kernels.library("amx"), kernels.library("cpu"))

    return install


@pytest.mark.parametrize("build", every_build())
def test_every_build_passes_the_trials_check(build):
    assert kernels.opened(library(build)).run_trial(ctypes.c_int64(1)) == 1


@pytest.mark.parametrize(("first", "winner"), [("quick", "amx"), ("slow", "avx512"), ("wrong", "avx512")])
def test_the_quicker_of_the_right_builds_wins(first, winner, pretend, caplog):
    pretend(first)
    assert kernels.chosen() == winner
    assert ("amx kernels gave a wrong result" in caplog.text) == (first == "wrong")


def test_a_near_tie_goes_to_the_newer_instructions():
    assert kernel_trials.Trial({"avx512": 95, "avxvnni": 100}).winner == "avx512"
    assert kernel_trials.Trial({"dotprod": 0}).winner is None


def test_the_choice_is_remembered_and_inspect_shows_it(pretend, llama, tmp_path, monkeypatch):
    pretend("slow")
    assert kernels.chosen() == "avx512"
    (record,) = (tmp_path / "home" / "trials").iterdir()
    record.write_text(json.dumps({"amx": 900, "avx512": 300}))
    monkeypatch.setattr(kernel_trials, "_held", {})  # as in a new process
    facts = json.loads(cli("inspect", llama, "--json").stdout)
    assert (facts["kernels"], facts["kernel_trial_gops"]) == ("amx", {"amx": 900, "avx512": 300})

    record.write_text("{")
    monkeypatch.setattr(kernel_trials, "_held", {})
    assert kernels.chosen() == "avx512"
    monkeypatch.setenv("FOVEAL_KERNELS", "amx")
    assert (kernels.chosen(), kernels.trial()) == ("amx", None)
