"""Checks pages against olmOCR-Bench's facts, with its authors' code. It runs in the scorer's environment.

Reads the facts and each side's pages as JSON, and prints which facts each side got right.
"""

import json
import shutil
import sys
from functools import partialmethod

from playwright.sync_api import BrowserType

# The scorer draws formulas in a browser. The system's Chromium spares it a download.
BrowserType.launch = partialmethod(BrowserType.launch, executable_path=shutil.which("chromium"))

if __name__ == "__main__":
    from olmocr.bench.tests import load_single_test

    facts, sides = json.load(sys.stdin)
    tests = [load_single_test(fact) for fact in facts]
    passed = {
        side: [bool(test.run(pages[f"{test.pdf} {test.page}"])[0]) for test in tests]
        for side, pages in sides.items()
    }
    print("", json.dumps(passed), sep="\n")
