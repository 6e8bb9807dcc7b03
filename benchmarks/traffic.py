"""Seeded requests of many kinds for a server. A tenth are cancelled, and a tenth are malformed."""

import base64
import io
import json
import random
from typing import Any

import httpx
from PIL import Image

CHAT = "/v1/chat/completions"
_KINDS = {"cancelled": 10, "malformed": 10, "text": 30, "picture": 20, "schema": 10, "choices": 8}
_KINDS |= {"completion": 8, "pdf": 2, "video": 2}
_WORDS = ("what", "is", "the", "colour", "of", "a", "sign", "when", "does", "it", "open", "안녕", "<image>")


def picture_url(
    dice: random.Random, kind: str = "PNG", frames: int = 1, size: tuple[int, int] | None = None
) -> str:
    size = size or (dice.randrange(64, 640), dice.randrange(64, 640))
    first, *more = (Image.frombytes("RGB", (8, 8), dice.randbytes(192)).resize(size) for _ in range(frames))
    first.save(file := io.BytesIO(), kind, **({"append_images": more, "duration": 1000} if more else {}))
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def _image(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def _malformed(dice: random.Random, body: dict[str, Any]) -> str:
    def with_part(part: dict[str, Any]) -> str:
        return json.dumps(body | {"messages": [{"role": "user", "content": [part]}]})

    url = picture_url(dice)
    return dice.choice(
        [
            json.dumps(body)[: dice.randrange(20)],
            json.dumps(body | {dice.choice(["messages", "temperature", "n", "tools", "seed"]): {"a": [1]}}),
            json.dumps(body | {"response_format": {"type": "json_schema", "schema": {"type": "nothing"}}}),
            with_part(_image(url[: 22 + len(url) // 8 * 4])),
            with_part(_image("data:image/png;base64,@@@a")),
            with_part({"type": "video_url", "video_url": {"url": url[:60]}}),
            with_part({"type": "text", "text": "a b " * 20_000}),
            with_part({"type": "audio", "audio": ""}),
        ]
    )


def mixed_request(http: httpx.Client, dice: random.Random) -> tuple[str, int | None]:
    """Its kind, and its status: None if the client left before it came, and 500 for a broken stream."""
    (kind,), text = (
        dice.choices(list(_KINDS), list(_KINDS.values())),
        " ".join(dice.choices(_WORDS, k=dice.randrange(3, 60))),
    )
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": dice.randrange(1, 24)}
    body |= {"stream": dice.random() < 0.5, "temperature": dice.choice([0, 1]), "seed": dice.randrange(99)}
    if kind == "picture" or (kind == "cancelled" and dice.random() < 0.3):
        parts.insert(0, _image(picture_url(dice)))
    elif kind == "pdf":
        parts.insert(0, {"type": "file", "file": {"file_data": picture_url(dice, "PDF")}})
    elif kind == "video":
        parts.insert(0, {"type": "video_url", "video_url": {"url": picture_url(dice, "GIF", frames=2)}})
    elif kind == "schema":
        body["response_format"] = {"type": "json_schema", "schema": {"enum": [text, dice.random()]}}
    elif kind == "choices":
        body |= {"n": 3, "logprobs": True, "top_logprobs": 5}
    elif kind == "completion":
        del body["messages"]
        body["prompt"] = text

    if kind == "cancelled":
        try:
            long = body | {"max_tokens": 1000, "ignore_eos": True}
            with http.stream(
                "POST", CHAT, json=long, timeout=httpx.Timeout(60, read=dice.choice([0.01, 0.3, 3]))
            ) as answer:
                return kind, answer.status_code
        except httpx.ReadTimeout:
            return kind, None
    content = _malformed(dice, body) if kind == "malformed" else json.dumps(body)
    answer = http.post("/v1/completions" if kind == "completion" else CHAT, content=content)
    streamed = answer.headers["content-type"].startswith("text/event-stream")
    broken = streamed and ('data: {"error"' in answer.text or not answer.text.endswith("data: [DONE]\n\n"))
    return kind, 500 if broken else answer.status_code
