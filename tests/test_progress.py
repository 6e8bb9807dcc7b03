import io
import sys

import pytest

from foveal import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "is_shown"), [(Terminal, True), (io.StringIO, False)])
def test_a_late_bar_appears_on_a_terminal_with_the_time_since_its_start(monkeypatch, stream, is_shown):
    monkeypatch.setattr(sys, "stderr", written := stream())
    with progress.LateBar("Reading", 100) as bar:
        bar.show(10)
        assert written.getvalue() == ""
        bar._started -= 5
        bar.show(40)
        assert ("Reading  40%" in written.getvalue() and "00:05<" in written.getvalue()) == is_shown
