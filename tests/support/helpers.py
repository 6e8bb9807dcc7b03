import io
import logging
import os
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from foveal.cli import entry
from foveal.cli.exits import INTERRUPTED
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_turns
from foveal.prompt.template import TemplateOptions

ROOT = Path(__file__).parents[2]
MEDIA = ROOT.parent / "shared" / "media"
PUBLISHED = ROOT.parent / "shared" / "published"
FOVEAL = [sys.executable, "-m", "foveal"]

needs_media = pytest.mark.skipif(not MEDIA.is_dir(), reason="the real pictures in ../shared/media are absent")
needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the real configs in ../shared/published are absent"
)


def built(model, messages, thinking=None, **framing):
    return model._prompts.build(
        read_turns(messages, []), Framing(**framing), TemplateOptions(thinking=thinking)
    )


def prompt_ids(model, messages, detail="full", **options):
    return built(model, messages, detail=detail, **options).token_ids


def assert_same_model(model, oracle, messages, *, tokens=12, tolerance=1e-3, detail="full"):
    """From the same pixels, float32 sums in another order stay well within 1e-3."""
    options = {"do_image_splitting": False} if detail == "low" else {}
    ids, logits, greedy = oracle.answer(messages, tokens, **options)
    assert prompt_ids(model, messages, detail) == ids
    np.testing.assert_allclose(model.logits(messages, detail=detail), logits, rtol=0, atol=tolerance)
    assert model.generate(messages, max_tokens=tokens, temperature=0, detail=detail).token_ids == greedy


def assert_follows(model, reference, messages, tokens=8):
    """Given Foveal's greedy answer, the reference has the same logits and top token at each step."""
    answer = model.generate(messages, max_tokens=tokens, temperature=0)
    length, logits = reference.logits(messages, answer.token_ids)
    assert answer.prompt_tokens == length
    np.testing.assert_allclose(model._forced(messages, [], {}, answer.token_ids), logits, rtol=0, atol=1e-3)
    assert logits.argmax(axis=1).tolist() == answer.token_ids


def cli(*arguments, env=None, input="", cwd=None, check=False):
    """Runs the `foveal` command in this process, and returns what `subprocess.run` would."""
    words, code = ["foveal", *map(str, arguments)], 0
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", "backslashreplace", write_through=True)
        for text in (input, "", "")
    )
    with (
        _process_settings_restored(),
        mock.patch.multiple(sys, argv=words, stdin=stdin, stdout=stdout, stderr=stderr),
        mock.patch.dict(os.environ, env or {}),
        chdir(cwd or Path.cwd()),
    ):
        try:
            entry.main()
        except SystemExit as stop:
            code = stop.code or 0
    if code == INTERRUPTED:  # Ctrl-C was meant for the whole test run
        raise KeyboardInterrupt
    printed = (each.buffer.getvalue().decode() for each in (stdout, stderr))
    result = subprocess.CompletedProcess(words, code, *printed)
    assert not (check and code), result.stderr
    return result


@contextmanager
def _process_settings_restored():
    """The command sets up logging and the handling of Ctrl-C for its whole process."""
    log = logging.getLogger("foveal")
    level, on_interrupt = log.level, signal.getsignal(signal.SIGINT)
    with mock.patch.object(log, "handlers", []), mock.patch("sys.unraisablehook", sys.unraisablehook):
        try:
            yield
        finally:
            log.setLevel(level)
            signal.signal(signal.SIGINT, on_interrupt)


def cli_process(*arguments, env=None, **options):
    """Runs the command in a new Python. That takes seconds, so use it only where the process matters."""
    command = [*FOVEAL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def assert_refused(result, *words):
    """Exit 2, and one message that is the last line."""
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1
    assert result.stdout == ""
    for word in words:
        assert word in result.stderr.splitlines()[-1]
