"""What the scripts beside this file do, on Linux, macOS and Windows. The first argument names the script."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

sys.path.insert(0, str(Path(__file__).parent))  # Python leaves it out if PYTHONSAFEPATH is set

from environments import ROOT, installed_extras, prepared

_EXTRAS = {"convert": "convert", "index": "index", "search": "index"}  # by the command that needs one


def foveal(arguments: list[str]) -> None:
    """Run the foveal command, without torch. An extra is installed when a command first needs it."""
    extras = installed_extras(".venv") | {_EXTRAS[each] for each in arguments[:1] if each in _EXTRAS}
    if any(each.partition("=")[0] == "--ray" for each in arguments):
        extras.add("ray")
    _become(prepared(".venv", f".[{','.join(sorted(extras))}]" if extras else "."), "foveal", arguments)


def test(arguments: list[str]) -> None:
    programs = _development()
    os.chdir(ROOT)
    # Some tests start a new Python, and each would compile the same modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    _become(programs, "pytest", arguments)


def benchmark(arguments: list[str]) -> None:
    """Run the benchmark that is named first, or else speed."""
    modules = (ROOT / "benchmarks").glob("*.py")
    names = [path.stem for path in modules if '__name__ == "__main__"' in path.read_text("utf-8")]
    name, *rest = arguments if arguments and arguments[0] in names else ["speed", *arguments]
    programs = prepared(".venv-benchmark", ".[benchmark]")
    os.environ["PYTHONPATH"] = str(ROOT)
    _become(programs, "python", ["-m", f"benchmarks.{name}", *rest])


def development(arguments: list[str]) -> None:
    """Install the tests' environment, and print the directory of its programs."""
    print(_development())


def _development() -> Path:
    # colpali-engine is an oracle that asks for an older torch and peft, and runs on these.
    return prepared(".venv-dev", ".[dev]", bare=["colpali-engine==0.3.18"])


def _become(programs: Path, name: str, arguments: list[str]) -> NoReturn:
    """Hand this process over to one of an environment's programs."""
    os.environ["PATH"] = os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)])
    command = [str(programs / name), *arguments]
    if sys.platform == "win32":  # where exec would give the prompt back while the program still runs
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets Ctrl-C too, and acts on it
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    scripts = {each.__name__: each for each in (foveal, test, benchmark, development)}
    try:
        scripts[sys.argv[1]](sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
