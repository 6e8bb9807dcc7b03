import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from foveal.prompt.inputs import Framing
from foveal.prompt.messages import read_turns

ROOT = Path(__file__).parent.parent
MEDIA = ROOT.parent / "shared" / "media"
PUBLISHED = ROOT.parent / "shared" / "published"
FOVEAL = [sys.executable, "-m", "foveal"]

needs_media = pytest.mark.skipif(not MEDIA.is_dir(), reason="the real pictures in ../shared/media are absent")
needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the real configs in ../shared/published are absent"
)


def built(model, messages, thinking=None, **framing):
    return model._prompts.build(read_turns(messages, []), Framing(**framing), thinking)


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


def forced_together(model, requests):
    """Each request's logits, when all run at once and every answer is made to repeat token 50."""
    seen, jobs = [], []
    for request in requests:
        seen.append(rows := [])
        limit = {"max_tokens": request["max_tokens"]}
        jobs.append(
            model._job(request["prompt"], request["media"], limit, lambda x, to=rows: to.append(x) or 50)
        )
        model._engine.submit(jobs[-1])
    model._engine.run_until(lambda: all(job.outcome for job in jobs))
    assert {job.outcome for job in jobs} == {"length"}
    return seen


def cli(*arguments, env=None, **options):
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


def count_work(model):
    """Counts the tower's passes, and records the rows and tokens of each run of the decoder."""
    engine, work = model._engine, {"passes": 0, "runs": []}
    see, extend = engine.vision._see, engine.graphs.extend

    def counted_see(feed):
        work["passes"] += 1
        return see(feed)

    def counted_extend(slots, embeddings, *others, logits):
        result = extend(slots, embeddings, *others, logits=logits)
        work["runs"].append((*embeddings.shape[:2], len(result)))
        return result

    engine.vision._see, engine.graphs.extend = counted_see, counted_extend
    return work
