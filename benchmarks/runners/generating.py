"""transformers, and any model that has its `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.runners import Reply, Runner, Setup


class Loaded(Runner):
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._device = setup.device
        self._processor = AutoProcessor.from_pretrained(setup.checkpoint)
        self._model = self._load(setup)

    def _load(self, setup: Setup) -> Any:
        torch.backends.cuda.enable_cudnn_sdp(False)  # with it, decoding on an H200 is 2.5 times slower
        dtype = {"f32": torch.float32, "f16": torch.float16}[setup.precision]
        return AutoModelForImageTextToText.from_pretrained(setup.checkpoint, dtype=dtype).to(setup.device)

    def answer(self, prompt: str, picture: str, tokens: int) -> Reply:
        text = self._rendered({"type": "image"}, {"type": "text", "text": prompt})
        return self._generate(tokens, text=[text], images=[Image.open(picture)])[0]

    def together(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        return self._generate(
            tokens, text=[self._rendered({"type": "text", "text": each}) for each in prompts]
        )

    def _rendered(self, *content: dict[str, str]) -> str:
        messages = [{"role": "user", "content": list(content)}]
        return self._processor.apply_chat_template(messages, add_generation_prompt=True)

    def _generate(self, tokens: int, **request: Any) -> list[Reply]:
        inputs = self._processor(**request, return_tensors="pt").to(self._device)
        streamer = _Streamer()
        self._model.generate(
            **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=streamer
        )
        return streamer.replies


class _Streamer:
    """It is handed the prompts, and then each step's tokens."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []

    def put(self, tokens: torch.Tensor) -> None:
        if not self.replies:
            self.replies = [Reply(len(prompt)) for prompt in tokens]
            return
        for reply, token in zip(self.replies, tokens.tolist(), strict=True):
            reply.add(token)

    def end(self) -> None:
        pass
