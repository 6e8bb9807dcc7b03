"""The tests mirror src/foveal, and share code only through tests/support."""

import re

from tests.support.helpers import ROOT

TESTS = ROOT / "tests"


def test_no_module_imports_a_test_module():
    importing = re.compile(r"^\s*(from|import) (tests\b|\.).*\btest_\w+", re.MULTILINE)
    assert [path for path in TESTS.rglob("*.py") if importing.search(path.read_text("utf-8"))] == []


def test_each_folder_of_tests_is_named_after_a_package():
    folders = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    packages = {path.parent.name for path in (ROOT / "src" / "foveal").glob("*/__init__.py")}
    assert folders - packages == {"compatibility", "end_to_end"}
