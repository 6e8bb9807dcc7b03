"""Work that goes on after the main thread has returned, and the thread pool that allows it."""

import subprocess
import sys
import threading

import pytest

from foveal.runtime.threads import ThreadPool
from tests.support.helpers import ROOT


def printed_by(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    return result.stdout.split()


def test_a_thread_can_export_and_use_a_cuda_model_after_the_main_thread_returns(llama, tmp_path):
    script = """
import sys, threading
import foveal
from foveal.runtime import devices
from tests.support.stand_in_gpu import StandIn

def answer(folder):
    model = foveal.load(foveal.export(sys.argv[1], sys.argv[2] + folder, target="cuda"))
    print(*model.generate("Hello", max_tokens=3, temperature=0).token_ids)

devices.BACKENDS["cuda"] = StandIn
answer("/early")
threading.Thread(target=lambda: (threading.main_thread().join(), answer("/late"))).start()
"""
    tokens = printed_by(script, llama, tmp_path)
    assert len(tokens) == 6
    assert tokens[:3] == tokens[3:]


def test_a_pool_works_in_a_forked_child_and_finishes_its_work_before_exit():
    script = """
import os, time
from foveal.runtime.threads import ThreadPool

pool = ThreadPool(1, "test")
pool.submit(int).result()
if os.fork() == 0:
    os.write(1, pool.submit(lambda: b"child ").result(60))
    os._exit(0)
os.wait()
pool.submit(lambda: (time.sleep(0.2), print("finished")))
"""
    assert printed_by(script) == ["child", "finished"]


def test_results_errors_and_cancelling_are_as_in_the_standard_pool():
    go, ran = threading.Event(), []
    with ThreadPool(1, "test") as pool:
        pool.submit(go.wait)
        assert pool.submit(ran.append, "cancelled").cancel()
        go.set()
        assert list(pool.map(abs, [-1, 2, -3])) == [1, 2, 3]
        with pytest.raises(ValueError, match="invalid literal"):
            pool.submit(int, "x", base=10).result()
        pool.submit(ran.append, "last")
    assert ran == ["last"]
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_a_dropped_pool_ends_all_its_threads():
    pool, together = ThreadPool(3, "test"), threading.Barrier(3)
    threads = set(pool.map(lambda _: (together.wait(60), threading.current_thread())[1], range(3)))
    del pool
    for thread in threads:
        thread.join(60)
    assert [thread.is_alive() for thread in threads] == [False] * 3
