"""The server and files that are slow, large or incomplete."""

import io
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from PIL import Image

import foveal
from foveal.api.model import frontend_of
from foveal.engine.encoder import VIDEOS_AT_ONCE
from foveal.media import opening
from foveal.media.workers import limits, pool
from foveal.server.media_work import FILES_AT_ONCE
from foveal.server.plan import plan
from foveal.server.settings import Settings
from tests.support.checkpoints import noise
from tests.support.films import write_film
from tests.support.pdf_files import UNDRAWN_LINE, nested_forms, one_page
from tests.support.serving import data_url, image, serving, until, user, video


def file(pdf):
    return {"type": "file", "file": {"file_data": data_url(pdf, "application/pdf")}}


def largest_worker():
    return max((each.resident_bytes() for each in list(pool._POOL._all) if each.alive), default=0)


@pytest.fixture(scope="module")
def served(folder):
    with foveal.load(folder) as model, serving(model) as server:
        yield server


def test_warnings_reach_the_client(served):
    (warning,) = served.chat(file(UNDRAWN_LINE), "What?").warnings
    assert "Page 1 of Attachment 1" in warning and "1 line" in warning
    chunks = list(served.chat(file(UNDRAWN_LINE), "What?", stream=True))
    assert [each.warnings for each in chunks if "warnings" in each.model_extra] == [[warning]]
    assert "warnings" not in served.chat(file(one_page()), "What?").model_extra


def test_warnings_reach_a_retrievers_client(retriever):
    with foveal.load(retriever(), precision="f32") as model, serving(model) as server:
        request = {"query": "paid", "documents": [{"content": [file(UNDRAWN_LINE)]}]}
        assert "1 line" in server.http.post("/rerank", json=request).json()["warnings"][0]


def test_a_jpeg_past_the_default_pixel_limit_is_decoded_smaller(served, model):
    Image.new("L", (9000, 8000), 128).save(photo := io.BytesIO(), "JPEG")
    (warning,) = served.chat(part := image(data_url(photo.getvalue())), "What?").warnings
    assert "9000x8000" in warning and "reduced size" in warning
    with serving(model, max_input_pixels=30_000_000) as strict, pytest.raises(openai.BadRequestError):
        strict.chat(part, "What?")


def test_a_page_past_a_limit_gets_a_400(served, monkeypatch):
    monkeypatch.setenv("FOVEAL_MEDIA_MEMORY_MB", "150")
    with pytest.raises(openai.BadRequestError, match=r"Page 1 of Attachment 1 .* limit of 150 MB"):
        served.chat(file(nested_forms()), "What?", stream=True)


def test_many_copies_of_a_bad_page_are_not_all_rendered(served, monkeypatch):
    monkeypatch.setenv("FOVEAL_MEDIA_MEMORY_MB", "140")
    tasks, stream = [], pool.stream
    monkeypatch.setattr(
        pool, "stream", lambda *given, **more: tasks.append(given[0]) or stream(*given, **more)
    )
    request = {"messages": [user(file(nested_forms()), "What?")]}
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: served.http.post("/chat/completions", json=request), range(6)))
    assert all(each.status_code == 400 and "limit of 140 MB" in each.text for each in replies)
    assert 1 <= tasks.count("pdf_reading.render") <= 2


def test_an_animation_past_the_pixel_limit_is_refused_before_it_is_decoded(model, tmp_path, monkeypatch):
    for side in (40, 400):
        noise(side, side).save(tmp_path / f"{side}.gif", save_all=True, append_images=[noise(side, side, 1)])
    threads, decode = [], opening.from_animation

    def noting_the_thread(*given):
        threads.append(threading.current_thread().name)
        return decode(*given)

    monkeypatch.setattr(opening, "from_animation", noting_the_thread)
    with serving(model, max_input_pixels=100_000) as server:
        assert server.chat(video(tmp_path / "40.gif"), "What?").choices
        with pytest.raises(openai.BadRequestError, match="400x400"):
            server.chat(video(tmp_path / "400.gif"), "What?")
    assert len(threads) == 1 and threads[0].startswith("foveal-media")  # of which there are only two


def test_a_slow_page_holds_no_one_up_and_ends_when_its_client_leaves(served, monkeypatch):
    monkeypatch.setenv("FOVEAL_MEDIA_MEMORY_MB", "4000")
    monkeypatch.setenv("FOVEAL_MEDIA_TIMEOUT", "100")
    request = httpx.Request("POST", served.url, json={"messages": [user(file(nested_forms()), "What?")]})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(request.content)}\r\n\r\n"
    )
    with socket.create_connection((request.url.host, request.url.port)) as client:
        client.sendall(head.encode() + request.content)
        until(lambda: largest_worker() > 150 << 20)
        (slow,) = (each for each in list(pool._POOL._all) if each.alive and each.busy)
        assert served.chat(image(noise(40, 30)), file(one_page(b"/Rotate 90")), "What?").choices
        assert slow.alive
        sizes = [slow.resident_bytes()]
    until(lambda: sizes.append(slow.resident_bytes()) or not slow.alive)
    assert max(sizes) < 3000 << 20  # so it was not the limit that ended it


def test_many_videos_at_once_take_only_the_planned_workers(served, tmp_path, monkeypatch):
    films = [video(write_film(tmp_path / f"{count}.mp4", count)) for count in range(1, 11)]
    in_use, counts, lock = set(), [], threading.Lock()
    take, give_back = pool._POOL.take, pool._POOL.give_back

    def counted_take():
        worker = take()
        with lock:
            in_use.add(worker)
            counts.append(len(in_use))
        return worker

    monkeypatch.setattr(pool._POOL, "take", counted_take)
    monkeypatch.setattr(pool._POOL, "give_back", lambda worker: in_use.discard(worker) or give_back(worker))
    with ThreadPoolExecutor(len(films)) as threads:
        assert all(threads.map(lambda film: served.chat(film, "What?", max_tokens=1).choices, films))
    assert len(counts) == 2 * len(films) and max(counts) <= FILES_AT_ONCE + VIDEOS_AT_ONCE


def test_the_plan_counts_the_workers_and_shrinks_them_but_not_the_context(model, monkeypatch, caplog):
    monkeypatch.setattr(limits, "_planned_bytes", math.inf)  # and puts it back afterwards
    room = model._engine.budget
    scarcest, free = room.scarcest, 1 << 40
    monkeypatch.setattr(room, "scarcest", lambda *given: (scarcest(*given)[0], free))
    roomy = plan(frontend_of(model), Settings(), may_shorten=True)
    assert limits.current_limits().memory_bytes == 1024 << 20
    free = roomy.needed - 1
    tight = plan(frontend_of(model), Settings(), may_shorten=True)
    assert (tight.context, roomy.needed - tight.needed) == (roomy.context, 7 * 512 << 20)
    assert limits.current_limits().memory_bytes == 512 << 20
    assert "only 512 MB" in caplog.text
