"""Servers on this machine's loopback, and the parts that clients send them."""

import base64
import io
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import foveal
from tests.support.helpers import FOVEAL


class Served:
    def __init__(self, url, key=None, process=None):
        self.url, self.process = url, process
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def chat(self, *content, **options):
        options = {"model": "any", "max_tokens": 8, "temperature": 0} | options
        return self.client.chat.completions.create(**{"messages": [user(*content)]} | options)

    def metric(self, name, **labels):
        samples = (
            s for each in text_string_to_metric_families(self.http.get("/metrics").text) for s in each.samples
        )
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def in_thread(app):
    """Gives the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none", lifespan="off"))
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def serving(model, **options):
    with in_thread(foveal.create_app(model, **options)) as url:
        yield Served(url, options.get("api_key"))


@contextmanager
def server_process(*flags, key=None, program=FOVEAL):
    command = [*program, "serve", "--port", "0", *map(str, flags), *(["--api-key", key] if key else [])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving on (\S+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield Served(found[1], key, process)
        finally:
            process.terminate()
            said = process.stderr.read()
            assert "Traceback" not in said, said


def data_url(data, kind="image/png"):
    if isinstance(data, Image.Image):
        data.save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image(picture, **more):
    return {
        "type": "image_url",
        "image_url": {"url": picture if isinstance(picture, str) else data_url(picture), **more},
    }


def video(path):
    return {"type": "video_url", "video_url": {"url": data_url(path.read_bytes(), "video/mp4")}}


def pdf(*pages):
    pages[0].save(file := io.BytesIO(), "PDF", append_images=pages[1:])
    return {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": data_url(file.getvalue(), "application/pdf")},
    }


def saved(tensor):
    import torch

    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def user(*content):
    return {
        "role": "user",
        "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in content],
    }


def text_of(answer):
    if isinstance(answer, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
    return answer.choices[0].message.content
