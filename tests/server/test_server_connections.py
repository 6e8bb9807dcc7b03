"""Clients that stall or leave, and a server that stops. All on real sockets, on loopback."""

import asyncio
import json
import select
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import openai
import pytest

from foveal.server import capacity
from foveal.server.gate import Gate
from foveal.server.metrics import Metrics
from foveal.server.settings import Settings
from tests.support.serving import Served, in_thread, server_process, serving, text_of, until, user

MB = 1 << 20


def post(served, body, sent=None):
    """A connection that has sent a request's head, and its body up to `sent`."""
    connection = socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), timeout=60)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:sent])
    return connection


def status(connection):
    return int(connection.recv(4096).split()[1])


def request(size=0, **fields):
    return json.dumps({"messages": [user("Hi")], "max_tokens": 1, **fields}).encode().ljust(size)


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def test_half_sent_uploads_take_no_place(model):
    with serving(model, max_queue=0) as served, ExitStack() as stack:
        stalled = [stack.enter_context(post(served, request(), sent % 2)) for sent in range(20)]
        until(lambda: served.metric("foveal_requests_open") == 20)
        assert text_of(served.chat("Hi"))
        stalled[0].sendall(request())
        assert status(stalled[0]) == 200


def test_stalled_uploads_give_their_bytes_to_live_ones(model):
    with serving(model, max_body_mb=1) as served, ExitStack() as stack:
        slow = stack.enter_context(post(served, request(), 5))
        stalled = [stack.enter_context(post(served, request(MB), -100)) for _ in range(12)]
        until(lambda: len(answered(stalled)) == 4)  # the budget holds eight
        assert status(stack.enter_context(post(served, request(MB)))) == 200
        until(lambda: len(answered(stalled)) == 5)
        assert {status(each) for each in answered(stalled)} == {429}
        slow.sendall(request()[5:])
        assert status(slow) == 200


def test_the_number_of_uploads_is_bounded(model, monkeypatch):
    monkeypatch.setattr(capacity, "_SPARE_UPLOADS", 2)
    with serving(model, max_queue=0) as served, ExitStack() as stack:
        stalled = [stack.enter_context(post(served, request(), 0)) for _ in range(15)]
        until(lambda: len(answered(stalled)) == 5)
        assert served.metric("foveal_requests_open") == 10
        assert text_of(served.chat("Hi"))


def test_whole_requests_still_fill_the_places_and_the_bytes(model):
    go, step = threading.Event(), model._engine.step
    model._engine.step = lambda: go.wait(60) and step()
    with serving(model, max_body_mb=1, max_queue=1) as served, ExitStack() as stack:
        stack.callback(go.set)
        late = stack.enter_context(post(served, request(), 0))
        waiting = [stack.enter_context(post(served, request(MB - 100))) for _ in range(8)]
        until(lambda: served.metric("foveal_sequences_waiting") == 8)
        assert status(stack.enter_context(post(served, request(1000)))) == 429
        waiting.append(stack.enter_context(post(served, request())))
        until(lambda: served.metric("foveal_sequences_waiting") == 9)
        late.sendall(request())
        assert status(late) == 429
        go.set()
        assert {status(each) for each in waiting} == {200}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_no_failure(stream, model, caplog):
    body = request(stream=stream, max_tokens=1500, ignore_eos=True)
    with serving(model) as served:
        for _ in range(2):
            # Two are uploading, eight are running and two are queued.
            clients = [post(served, body, sent) for sent in [0, 9, *[None] * 10]]
            until(lambda: served.metric("foveal_sequences_running") == 8)
            for each in clients:
                each.close()
            until(
                lambda: served.metric("foveal_requests_open") + served.metric("foveal_sequences_running") == 0
            )
        assert served.metric("foveal_requests_total", status="499") == 24
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []


def test_a_handler_has_ended_before_its_jobs_are_cancelled():
    """Otherwise a stream could see its job's cancellation first, and log that with a traceback."""
    events = []

    async def handler(scope, receive, send):
        scope["state"]["held"].callback(events.append, "jobs cancelled")
        events.append("started")
        with suppress(asyncio.CancelledError):  # as a library might
            await asyncio.Future()
        try:
            await asyncio.Future()
        finally:
            events.append("ended")

    with in_thread(Gate(handler, Settings(), 1, Metrics(), ())) as url:
        with post(Served(url), b"{}"):
            until(lambda: events)
        until(lambda: "jobs cancelled" in events)
        assert events == ["started", "ended", "jobs cancelled"]


# The engine makes a first token, and then never comes back from a step.
STUCK = """
import threading
from foveal.engine.job import Job
advance = Job.advance
Job.advance = lambda job, logits: threading.Event().wait() if job.token_ids else advance(job, logits)
import foveal.__main__
"""


def test_when_the_drain_times_out_clients_are_told_and_the_process_exits(folder):
    with server_process("-m", folder, "--drain-timeout", 1, program=[sys.executable, "-c", STUCK]) as served:
        stream = served.chat("Hi", stream=True)
        with post(served, request()) as queued, post(served, request(), 3) as uploading:
            until(lambda: served.metric("foveal_requests_open") == 3)
            served.process.terminate()
            assert [status(queued), status(uploading)] == [503, 503]
        with pytest.raises(openai.APIError, match="The server stopped"):
            list(stream)
        assert served.process.wait(30) == 0


def test_ctrl_c_stops_a_server_with_130(folder):
    with server_process("-m", folder) as served:
        served.process.send_signal(signal.SIGINT)
        assert served.process.wait(30) == 130
