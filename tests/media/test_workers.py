"""No PDF or video can hang or crash the process, and no worker outlives its use."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing.connection import Connection
from types import SimpleNamespace

import psutil
import pytest

import foveal
from foveal.cli.head_start import prepare_for
from foveal.media.opening import open_medium
from foveal.media.workers import pool
from tests.support.films import write_film
from tests.support.pdf_files import UNDRAWN_LINE, nested_forms, one_page, rendered
from tests.support.serving import until


def rendering_worker():
    """Waits for the worker that the nested forms have begun to fill."""
    until(lambda: busy_workers())
    return psutil.Process(busy_workers()[0]._process.pid)


def busy_workers():
    return [each for each in list(pool._POOL._all) if each.alive and each.resident_bytes() > 150 << 20]


@pytest.fixture
def generous_limits(monkeypatch):
    monkeypatch.setenv("FOVEAL_MEDIA_MEMORY_MB", "4000")
    monkeypatch.setenv("FOVEAL_MEDIA_TIMEOUT", "100")


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("FOVEAL_MEDIA_MEMORY_MB", "150", "limit of 150 MB"), ("FOVEAL_MEDIA_TIMEOUT", "0.5", "limit of 0.5 s")],
)
def test_a_page_past_a_limit_fails_its_own_request(model, monkeypatch, variable, value, words):
    rendered(one_page())  # so that a worker has started
    monkeypatch.setenv(variable, value)
    requests = [{"prompt": "What?", "media": media} for media in ([nested_forms()], [])]
    outcomes = dict(model.batch(requests, max_tokens=2))
    assert isinstance(outcomes[0], foveal.MediaError)
    assert "Page 1 of" in str(outcomes[0]) and words in str(outcomes[0]) and variable in str(outcomes[0])
    assert outcomes[1].token_ids
    assert not busy_workers()
    monkeypatch.delenv(variable)
    assert model.generate("What?", [one_page()], max_tokens=2).token_ids


def test_a_video_past_the_memory_limit(tmp_path, monkeypatch):
    path = write_film(tmp_path / "large.mp4", 1, size=(4096, 4096), options={"preset": "ultrafast"})
    video = open_medium(path)
    monkeypatch.setenv("FOVEAL_MEDIA_MEMORY_MB", "40")  # frames may take twice the limit
    with pytest.raises(foveal.MediaError, match=r"large\.mp4 takes more than the limit of 80 MB"):
        list(video.decode([0]))


def test_a_long_file_restarts_the_time_limit(tmp_path, monkeypatch):
    path = write_film(tmp_path / "raw.avi", 40, size=(320, 240), codec="rawvideo")
    replies, receive = [], pool.receive
    monkeypatch.setattr(pool, "receive", lambda pipe: replies.append(receive(pipe)) or replies[-1])
    assert open_medium(path).count == 40
    assert [each.kind for each in replies].count("progress") == path.stat().st_size >> 20 > 1


@pytest.mark.parametrize(("seconds_a_frame", "refused"), [(0.4, False), (0.9, True)])
def test_many_slow_frames_add_up_to_the_time_limit(tmp_path, monkeypatch, seconds_a_frame, refused):
    """By a clock that moves only when a frame arrives. No single frame comes near the limit."""
    video = open_medium(write_film(tmp_path / "slow.mp4", 60))
    monkeypatch.setenv("FOVEAL_MEDIA_TIMEOUT", "10")
    answered, poll = [], Connection.poll
    monkeypatch.setattr(Connection, "poll", lambda *given: answered.append(poll(*given)) or answered[-1])
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: sum(answered) * seconds_a_frame))
    with pytest.raises(foveal.MediaError, match="limit of 10 seconds") if refused else nullcontext():
        assert len(list(video.decode(range(60)))) == 60


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_a_limit_that_is_not_a_positive_number(monkeypatch, value):
    monkeypatch.setenv("FOVEAL_MEDIA_TIMEOUT", value)
    with pytest.raises(foveal.FovealError, match="FOVEAL_MEDIA_TIMEOUT is"):
        rendered(one_page())


def test_a_crash_harms_no_other_file(generous_limits, film):
    frames = open_medium(film).decode([0, 1])
    next(frames)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(rendered, nested_forms())
        rendering_worker().send_signal(signal.SIGABRT)
        with pytest.raises(foveal.MediaError, match=r"Page 1 of a\.pdf crashed"):
            result.result()
    assert next(frames).size == (150, 100)


def test_a_worker_that_died_while_idle_is_replaced():
    rendered(one_page())
    for worker in pool._POOL._idle:
        os.kill(worker._process.pid, signal.SIGKILL)
    until(lambda: not any(each.alive for each in pool._POOL._idle))
    assert rendered(one_page()).min() == 255


def test_a_command_starts_its_worker_early_and_then_uses_it(monkeypatch):
    monkeypatch.setattr(pool, "_POOL", fresh := pool._Pool())
    prepare_for(["photo.jpg", "notes"])
    assert not fresh._all
    prepare_for(["photo.jpg", "Report.PDF"])
    (worker,) = fresh._all
    assert rendered(one_page()).min() == 255
    assert fresh._all == {worker}
    worker.kill()


def test_a_cancelled_request_ends_its_render(model, generous_limits):
    stream = model.stream("What?", [nested_forms()])
    with ThreadPoolExecutor() as threads:
        result = threads.submit(lambda: stream.answer)
        worker = rendering_worker()
        stream.close()
        with pytest.raises(foveal.FovealError, match="cancelled"):
            result.result()
    worker.wait(timeout=20)  # far less than its limit


def test_ctrl_c_ends_a_render(model, generous_limits):
    workers, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        workers.append(rendering_worker())
        os.kill(os.getpid(), signal.SIGINT)

    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate("What?", [nested_forms()])
    finally:
        signal.signal(signal.SIGINT, before)
    workers[0].wait(timeout=20)  # far less than its limit, and with no further step of the engine
    assert model.generate("What?", [one_page()], max_tokens=2).token_ids


def test_a_path_that_only_this_process_has(tmp_path):
    (path := tmp_path / "gone.pdf").write_bytes(one_page())
    with path.open("rb") as file:
        path.unlink()
        assert rendered(type(path)(f"/dev/fd/{file.fileno()}")).min() == 255


def test_warnings_reach_the_answer_also_from_a_cache(model, tmp_path):
    film = write_film(tmp_path / "cut.mkv", 40, options={"g": "1"}).read_bytes()
    media = [UNDRAWN_LINE, film[: len(film) // 2]]
    first = model.generate("What?", media, max_tokens=1)
    assert sorted("1 line" in each for each in first.warnings) == [False, True]
    assert any("cut short" in each for each in first.warnings)
    again = model.generate("What else?", media, max_tokens=1)
    assert again.cached_tokens and again.warnings == first.warnings
    assert model.generate("What?", [one_page()], max_tokens=1).warnings == ()


SCRIPT = """
import multiprocessing, os, sys
from foveal.media.opening import open_pages

def size(name):
    return open_pages(name).page(0).decode().size

print("once", size("plain.pdf"), flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map(size, ["plain.pdf"]), flush=True)
if not os.fork():
    sys.exit()
os.wait()
print(size("plain.pdf"), flush=True)
size("nested.pdf")
"""


def test_a_script_with_no_main_guard_that_forks_and_is_killed(tmp_path, generous_limits):
    (files := tmp_path / "files").mkdir()
    (files / "plain.pdf").write_bytes(one_page())
    (files / "nested.pdf").write_bytes(nested_forms())
    for name in ("signal", "pickle", "loky"):  # the user's files are never imported
        (files / f"{name}.py").write_text("raise SystemExit('imported')")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([sys.executable, script], cwd=files, **output) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            assert lines == ["once (1667, 2223)\n", *["(1667, 2223)\n"] * 2]
            until(lambda: any(each.memory_info().rss > 150 << 20 for each in process.children()))
            children = process.children()
        finally:
            process.kill()
        assert process.stdout.read() == ""
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))
