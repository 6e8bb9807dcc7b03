"""Makes the virtual environments of this checkout. It needs only the standard library."""

import errno
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_RECORD = "built-from"  # in an environment: its requirement, and then a digest of what it was built from
# These folders are large, and little of them is ever imported.
_RARELY_USED = r"site-packages.*/(tests|transformers/models|torch/_inductor|torch/testing|ray/rllib)/"


def prepared(name: str, requirement: str, bare: Sequence[str] = ()) -> Path:
    """The directory of an environment's programs. It is installed first, unless it is up to date.

    The `bare` packages are installed without their dependencies.
    """
    home = ROOT / name
    programs = home / ("Scripts" if sys.platform == "win32" else "bin")
    with _one_at_a_time():
        record = [requirement, _digest(bare)]
        if _read_record(home) != record:
            print(f"Installing Foveal and what it needs into {name}", file=sys.stderr, flush=True)
            _install(home, programs / "python", requirement, bare)
            (home / _RECORD).write_text("\n".join(record) + "\n", encoding="utf-8")
    return programs


def installed_extras(name: str) -> set[str]:
    """The extras of Foveal that an environment has."""
    requirement = "".join(_read_record(ROOT / name)[:1])
    return set(requirement[2:-1].split(",")) if requirement.startswith(".[") else set()


def _read_record(home: Path) -> list[str]:
    try:
        return (home / _RECORD).read_text("utf-8", errors="replace").splitlines()
    except OSError:
        return []


def _digest(bare: Sequence[str]) -> str:
    """It covers all that an editable installation does not pick up by itself."""
    kernels = (path for path in (ROOT / "kernels").rglob("[!.]*") if path.is_file())
    files = [ROOT / "pyproject.toml", ROOT / "hatch_build.py", *sorted(kernels)]
    digest = hashlib.sha256(" ".join(bare).encode())
    for path in files:
        digest.update(os.fsencode(path.relative_to(ROOT)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _install(home: Path, python: Path, requirement: str, bare: Sequence[str]) -> None:
    import subprocess  # an environment that is up to date should start without delay

    def run(*command: object) -> None:
        arguments = list(map(str, command))
        if status := subprocess.call(arguments, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
            sys.exit(status)

    if sys.version_info < (3, 11):  # noqa: UP036  (macOS comes with an older Python)
        sys.exit(
            f"Foveal needs Python 3.11 or later, but {sys.executable} is older. Set PYTHON to a newer one."
        )
    run(sys.executable, "-m", "venv", home)
    pip_install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    run(*pip_install, "--editable", requirement)
    if bare:
        run(*pip_install, "--no-deps", *bare)
    # pip would compile the bytecode on one core. Some packages ship files that are not meant to compile.
    left_out = _RARELY_USED.replace("/", r"[/\\]")
    compiling = [str(python), "-m", "compileall", "-qq", "-j", "0", "-x", left_out, str(home / "lib")]
    subprocess.call(compiling, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Wait for any other installation. The lock is on this file, and ends when that is closed."""
    with Path(__file__).open("rb", buffering=0) as file:
        if sys.platform == "win32":
            import msvcrt

            file.seek(1 << 30)  # past the end, since other processes cannot read a locked byte
            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    if error.errno != errno.EDEADLOCK:  # which only means that ten seconds have passed
                        break
        else:
            import fcntl

            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
