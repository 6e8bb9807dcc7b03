"""Ctrl-C at a chosen moment of a command's start."""

import subprocess
import sys

import pytest

# It sends itself SIGINT when the named function is called, or when the named module starts to run.
PROGRAM = """
import signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
module, function = sys.argv.pop(1).split(":")

def watch(frame, event, _):
    if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)

sys.settrace(watch)
threading.settrace(watch)
import foveal.__main__
"""


def assert_interrupted(*command):
    result = subprocess.run(
        [sys.executable, "-c", *map(str, command)], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 130, result.stderr
    assert not {"Traceback", "Exception", "Error:", "KeyboardInterrupt"} & set(result.stderr.split())


@pytest.mark.parametrize(
    "moment",
    [
        "foveal.cli.exits:<module>",
        "foveal.errors:<module>",
        "typer:<module>",
        "numpy.exceptions:<module>",
        "foveal.runtime.graphs:__init__",
        "foveal.frontend.prompt_files:read_prompt_builder",
    ],
)
def test_while_importing_or_loading(moment, folder):
    assert_interrupted(PROGRAM, moment, "run", "Hi", "-m", folder)


def test_while_compiling_it_leaves_nothing_behind(llama, tmp_path):
    assert_interrupted(PROGRAM, "foveal.graph.builder:save", "export", llama, "-o", tmp_path / "folder")
    assert list(tmp_path.iterdir()) == []


RUNNER = """
import atexit, signal, sys, threading, time
from foveal.cli import exits
exits._GRACE_S = exits._UNWINDING_S = 0.2
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = lambda: signal.raise_signal(signal.SIGINT)
exits.run_interruptibly(lambda: exec(sys.argv[1], globals()))
"""
AWKWARD = {
    "in a finalizer": "class A:\n  def __del__(self): interrupt()\nA()",
    "wrapped by a library": "try: interrupt()\nexcept BaseException: raise RuntimeError",
    "with a clean-up that hangs": "try: interrupt()\nfinally: threading.Event().wait()",
    "beside a stuck thread": "threading.Thread(target=threading.Event().wait).start(); interrupt()",
    "while exiting": "atexit.register(interrupt)",
}


@pytest.mark.parametrize("case", AWKWARD)
def test_where_python_would_print_it_or_hang(case):
    assert_interrupted(RUNNER, AWKWARD[case])


def test_a_command_that_catches_it_goes_on_as_chat_does():
    command = "try: interrupt()\nexcept KeyboardInterrupt: pass\ntime.sleep(0.6)"
    assert subprocess.run([sys.executable, "-c", RUNNER, command]).returncode == 0
