"""One side of the speed benchmark, in a process of its own. Prints its figures as JSON."""

import json
import sys
import time
from dataclasses import dataclass
from typing import Any

from PIL import Image

PROMPT = "Describe this image in detail."
WARM_UP = Image.new("RGB", (64, 64), "grey")  # another picture, so that no cache holds the timed one


@dataclass(frozen=True)
class Task:
    side: str  # "transformers", "foveal" or "export"
    precision: str
    model: str
    picture: str
    tokens: int
    device: str
    threads: int


def run_foveal(task: Task) -> dict[str, float]:
    import foveal

    model = foveal.load(task.model, precision=task.precision, device=task.device, threads=task.threads)
    model.generate("Hello", [WARM_UP], detail="low", max_tokens=8)
    answer = model.generate(PROMPT, [task.picture], max_tokens=task.tokens, temperature=0)
    return {
        "prompt_tokens": answer.prompt_tokens,
        "tokens": len(answer.token_ids),
        "first_token_s": answer.timings.first_token_s,
        "decode_tokens_per_s": answer.timings.decode_tokens_per_s,
    }


class Stopwatch(list[float]):
    """A streamer for transformers, which hands it the prompt and then each token, on the host."""

    def put(self, tokens: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def run_transformers(task: Task) -> dict[str, float]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(task.threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # with it, decoding on an H200 is 2.5 times slower
    dtype = {"f32": torch.float32, "f16": torch.float16}[task.precision]
    processor = AutoProcessor.from_pretrained(task.model)
    model = AutoModelForImageTextToText.from_pretrained(task.model, dtype=dtype).to(task.device)

    def generate(prompt: str, picture: Image.Image, tokens: int, **options: Any) -> tuple[int, Stopwatch]:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[picture], return_tensors="pt", **options).to(task.device)
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=(stopwatch := Stopwatch()))
        return inputs["input_ids"].shape[1], stopwatch

    generate("Hello", WARM_UP, 8, do_image_splitting=False)
    started = time.perf_counter()
    prompt_tokens, (_, *times) = generate(PROMPT, Image.open(task.picture), task.tokens)
    return {
        "prompt_tokens": prompt_tokens,
        "tokens": len(times),
        "first_token_s": times[0] - started,
        "decode_tokens_per_s": (len(times) - 1) / (times[-1] - times[0]),
    }


def run_export(task: Task) -> dict[str, float]:
    import tempfile

    import foveal

    with tempfile.TemporaryDirectory() as scratch:
        foveal.export(task.model, scratch, precision=task.precision, target=task.device)
    return {}


if __name__ == "__main__":
    task = Task(**json.loads(sys.argv[1]))
    run = {"foveal": run_foveal, "transformers": run_transformers, "export": run_export}[task.side]
    print(json.dumps(run(task)))
