"""What the server refuses. Every host here is a server that the test starts on loopback."""

import asyncio
import base64
import io
import json
import os
import pickle
import zipfile

import httpx
import openai
import pytest
import torch
from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse, StreamingResponse

import foveal
from tests.support.checkpoints import noise
from tests.support.serving import data_url, image, in_thread, pdf, saved, serving, text_of, user, video

PNG = base64.b64decode(data_url(noise(40, 40)).split(",")[1])


def refusal(served, *content, **options):
    with pytest.raises(openai.APIStatusError) as refused:
        served.chat(*content, **options)
    assert 400 <= refused.value.status_code < 500
    assert refused.value.body.keys() == {"message", "type", "param", "code"}
    return refused.value.body["message"]


def host(visits):
    app = FastAPI()

    @app.get("/{what}")
    async def answer(what: str, to: str = ""):
        async def endless():
            while what == "endless":
                yield bytes(1 << 16)
                await asyncio.sleep(0)
            await asyncio.sleep(3)

        visits.append(what)
        if what in ("redirect", "circle"):
            return RedirectResponse(to or "/circle")
        return (
            StreamingResponse(endless())
            if what in ("endless", "stall")
            else Response(PNG, 200 if what == "picture" else 404)
        )

    return in_thread(app)


def test_by_default_nothing_is_fetched_or_read(model, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    with host(visits := []) as url, serving(model) as served:
        assert "--allowed-media-domains" in refusal(served, image(f"{url}/picture"))
        assert "reads no files" in refusal(served, image(path.as_uri()))
        assert "Send a data URL" in refusal(served, image(str(path)))
        refusal(served, {"type": "image", "image": str(path)})
        refusal(served, {"type": "file", "file": {"file_data": str(path)}})
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": f"{url}/picture"}}}
        assert "cannot be enforced" in refusal(served, "Hi", response_format=form)
    assert visits == []


def test_each_hop_is_checked_and_bounded(model):
    with host([]) as near, host(visits := []) as far:
        limits = {
            "allowed_media_domains": [near.removeprefix("http://")],
            "max_body_mb": 1,
            "fetch_timeout": 1,
        }
        with serving(model, **limits) as served:
            expected = text_of(served.chat(image(data_url(PNG)), "Hi"))
            assert text_of(served.chat(image(f"{near}/redirect?to=/picture"), "Hi")) == expected
            for url, words in [
                (f"{far}/picture", "may not fetch"),
                (f"{near}/redirect?to={far}/picture", "may not fetch"),
                (f"{near}@{far.removeprefix('http://')}/picture", "may not fetch"),
                (f"{near}/circle", "redirects more than 5"),
                (f"{near}/absent", "status 404"),
                (f"{near}/endless", "over the limit of 1,048,576"),
                (f"{near}/stall", "within 1 s"),
            ]:
                assert words in refusal(served, image(url), "Hi")
    assert visits == []


def test_a_local_file_must_lie_inside_after_its_links(model, tmp_path):
    (inside := tmp_path / "media").mkdir()
    (tmp_path / "media2").mkdir()
    for name in ("media/a b.png", "secret.png", "media2/a.png"):
        (tmp_path / name).write_bytes(PNG)
    (inside / "out.png").symlink_to(tmp_path / "secret.png")
    (inside / "in.png").symlink_to("a b.png")
    os.mkfifo(inside / "pipe")
    with serving(model, allowed_local_media_path=inside) as served:
        for url in ((inside / "a b.png").as_uri(), "file://in.png"):
            assert text_of(served.chat(image(url), "Hi"))
        for name in ("out.png", "../secret.png", "%2e%2e/secret.png", "../media2/a.png", "pipe", "%00", "."):
            assert "not a file in the directory" in refusal(served, image(f"{inside.as_uri()}/{name}"))


def test_the_key_and_pages_of_other_sites(model):
    with serving(model, api_key="sésame".encode().hex(), allowed_origins=["http://friend.test"]) as served:
        for header in (b"", b"Bearer wrong", b"Bearer \xe9", b"Basic " + served.client.api_key.encode()):
            routes = ("/", "/health", "/v1/models", "/metrics", "/absent")
            answers = [
                httpx.get(served.url + each, headers={"Authorization": header}, trust_env=False)
                for each in routes
            ]
            assert [each.status_code for each in answers] == [200, 200, 401, 401, 401]
        assert "--allowed-origins" in refusal(served, "Hi", extra_headers={"Origin": "http://stranger.test"})
        assert text_of(served.chat("Hi", extra_headers={"Origin": served.url}))
        allowed = served.http.get("/v1/models", headers={"Origin": "http://friend.test"})
        assert allowed.headers["Access-Control-Allow-Origin"] == "http://friend.test"


def test_the_stated_limits(model, film):
    limits = {
        "max_body_mb": 1,
        "max_media": 2,
        "max_input_pixels": 2_000_000,
        "max_frames": 2,
        "max_pixels": 4096,
    }
    with serving(model, **limits) as served:
        assert "--max-body-mb" in refusal(served, "x" * (1 << 20))
        assert served.http.post("/v1/completions", content=iter([b" " * (1 << 19)] * 3)).status_code == 413
        assert "--max-media" in refusal(served, *[image(noise(9, 9))] * 3)
        assert "at least 3 images, videos and pages" in refusal(served, pdf(*[noise(9, 9)] * 3))
        assert "--max-input-pixels" in refusal(served, image(noise(1, 1).resize((2000, 1001))))
        assert "limit is 2" in refusal(
            served, video(film), extra_body={"media_io_kwargs": {"video": {"num_frames": 3}}}
        )
        assert "limit is 4,096" in refusal(
            served, "Hi", extra_body={"mm_processor_kwargs": {"max_pixels": 5000}}
        )
        wanted = model.generate("Hi", [film], max_frames=2, max_tokens=1).prompt_tokens
        assert served.chat(video(film), "Hi").usage.prompt_tokens == wanted


def test_a_request_cannot_ask_for_a_larger_pass_than_was_planned(qwen):
    with serving(foveal.load(qwen("qwen2_vl"))) as served:
        raised = {"mm_processor_kwargs": {"max_pixels": 10**6}}
        assert "planned its memory" in refusal(
            served, image(noise(9, 9).resize((900, 900))), extra_body=raised
        )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_embeddings_are_data_alone(model, tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap(tmp_path / "ran"), 2))
    with serving(model) as served:
        for tensor, words in [
            (base64.b64encode(file.getvalue()).decode(), "not one dense tensor"),
            (saved(torch.zeros(1).expand(1 << 20, 1 << 14)), "repeats its values"),
            (saved(torch.zeros(4, 64).to_sparse()), "not one dense tensor"),
            (saved(torch.zeros(5, 64)), "shaped (4, 64), not (5, 64)"),
            (saved(torch.full((4, 64), torch.nan)), "NaN"),
            (saved(torch.tensor(1.0)), "shaped"),
        ]:
            assert words in refusal(served, {"type": "image_embeds", "image_embeds": tensor})
        assert served.chat({"type": "image_embeds", "image_embeds": saved(torch.ones(64, 4).bfloat16().T)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stream", [False, True])
def test_a_mistake_is_named(stream, model):
    with serving(model) as served:
        for content, options, words in [
            ([image(data_url(PNG[:900]))], {}, "Attachment 1 (image_url) is damaged"),
            (["Hi"], {"extra_body": {"mirostat": 2}}, "mirostat is not a known name"),
            (["Hi"], {"extra_body": {"guided_regex": "("}}, "cannot be enforced"),
            (["Hi"], {"messages": [user("")] * 4097}, "at most 4096"),
            (["Hi"], {"top_p": 7}, "top_p"),
            (["Hi"], {"n": 17}, "n is 17"),
            (["Hi"], {"max_tokens": 0}, "max_tokens"),
            (["Hi"], {"logit_bias": {9999: 1}}, "logit_bias"),
            (["Hi"], {"tool_choice": "required"}, "tool_choice"),
            (["Hi"], {"reasoning_effort": "high"}, "no switch for thinking"),
            ([{"type": "file", "file": {"file_id": "file-1"}}], {}, "file_data is missing"),
        ]:
            assert words in refusal(served, *content, stream=stream, **options)
        for body in ("", "[]", "[" * 100_000, json.dumps({"messages": [user("\ud800")]}), '{"\\ud800": 1}'):
            answer = served.http.post("/v1/chat/completions", content=body)
            assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
        assert served.http.post("/v1/completions", json={"prompt": [1 << 32]}).status_code == 400
        renamed = {"Host": "stranger.test:8000", "Origin": "http://stranger.test:8000"}
        assert "--allowed-origins" in refusal(served, "Hi", extra_headers=renamed)
        assert served.http.get("/v1/absent").json()["error"]["type"] == "not_found_error"
