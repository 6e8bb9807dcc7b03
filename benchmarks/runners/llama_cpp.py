"""llama-server, which the runner starts on a free port of this machine.

Answers are not streamed, since reading them would take time from its threads. The server times its decoding.
"""

import base64
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.runners import Reply, Runner, Setup

_CONTEXT = 2048  # a slot's: it takes its memory at the start


class Loaded(Runner):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._start(slots=1)

    def answer(self, prompt: str, picture: str, tokens: int) -> Reply:
        data = base64.b64encode(Path(picture).read_bytes()).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        text = self._rendered([image, {"type": "text", "text": prompt}])
        return self._complete({"prompt_string": text, "multimodal_data": [data]}, tokens)

    def together(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        self.close()  # slots for these would have counted in a single request's memory
        self._start(slots=len(prompts))
        texts = [self._rendered([{"type": "text", "text": prompt}]) for prompt in prompts]
        with ThreadPoolExecutor(len(texts)) as pool:
            for count in (1, tokens):  # each slot reads its prompt first, so that all start decoding at once
                replies = list(pool.map(self._complete, texts, [count] * len(texts), range(len(texts))))
        return replies

    def close(self) -> None:
        self._server.terminate()
        self._server.wait()

    def _start(self, slots: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        folder = Path(self._setup.folder)
        command = [
            *(Path(sys.executable).with_name("llama-server"), "--offline", "--port", port),
            *("--model", folder / "model.gguf", "--mmproj", folder / "mmproj-model.gguf"),
            *("--threads", self._setup.threads, "--parallel", slots, "--ctx-size", slots * _CONTEXT),
            *("--cache-ram", 0),
        ]
        self.launched = time.time()
        self._server = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
        self.process = self._server.pid
        while self._server.poll() is None:
            with suppress(httpx.TransportError):
                if self._client.get("/health").is_success:
                    return
            time.sleep(0.02)
        sys.exit("llama-server did not start.")

    def _rendered(self, content: list[dict[str, Any]]) -> str:
        request = {"messages": [{"role": "user", "content": content}]}
        return self._client.post("/apply-template", json=request).raise_for_status().json()["prompt"]

    def _complete(self, prompt: object, tokens: int, slot: int = 0) -> Reply:
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
        request |= {"ignore_eos": True, "return_tokens": True, "id_slot": slot}
        result = self._client.post("/completion", json=request).raise_for_status().json()
        ended, seconds = time.time(), result["timings"]["predicted_ms"] / 1e3  # from the first token
        times = np.linspace(ended - seconds, ended, len(result["tokens"])).tolist()
        return Reply(result["tokens_evaluated"], result["tokens"], times)
