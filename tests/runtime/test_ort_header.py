"""kernels/ort.h describes ONNX Runtime's C interface by hand. This checks it against the installed library.

The library has no symbols for its table of functions, so each function is identified by what it does.
"""

import ctypes
import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a C++ compiler"
)

PROBE = ROOT / "tests" / "support" / "ort_probe"
ENUM = re.search(r"enum Function \{(.*?)\}", (ROOT / "kernels" / "ort.h").read_text("utf-8"), re.DOTALL)[1]
NUMBERS = [int(number) for number in re.findall(r"\w+ = (\d+)", ENUM)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{ROOT / 'kernels'}", f"-DLAST_FUNCTION={max(NUMBERS)}"]
    subprocess.run(["c++", *flags, PROBE.with_suffix(".cpp"), "-o", path], check=True)
    return path


def probe(library, *arguments):
    command = [sys.executable, "-P", PROBE.with_suffix(".py"), library, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=library.parent)
    assert result.returncode == 0, result.stderr
    return result.stdout


def unnoticed(library, faults):
    return json.loads(probe(library, json.dumps(faults)))


def test_the_header_fits_the_installed_library(library):
    probe(library)


def test_the_check_fails_if_any_number_is_off_by_one(library):
    """So a function that is added to the header must be used by the probe too."""
    faults = [["misnumber", number, by] for number in NUMBERS for by in (-1, 1) if number + by >= 0]
    assert faults and unnoticed(library, faults) == []


@pytest.mark.proof
def test_the_check_fails_if_two_fields_of_an_operator_change_places(library):
    fields = range(ctypes.CDLL(library).count_fields() - 1)
    missed = [field for _, field in unnoticed(library, [["swap_with_next", field] for field in fields])]
    # Fields 11 and 12 both return 0, 20 and 21 both return 1, and 13 to 16 and 22 to 25 are all null.
    interchangeable = [11, 13, 14, 15, 20, 22, 23, 24]
    # ONNX Runtime also runs the probe if `infer_shapes` and `first_opset` change places.
    assert sorted({*missed} - {*interchangeable}) == [19]
