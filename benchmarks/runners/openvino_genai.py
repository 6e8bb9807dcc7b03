"""OpenVINO through openvino-genai, which needs no torch."""

from collections.abc import Sequence

import numpy as np
import openvino
import openvino_genai as genai
from PIL import Image

from benchmarks.runners import Reply, Runner, Setup


class Loaded(Runner):
    def __init__(self, setup: Setup) -> None:
        self._folder, self._settings = setup.folder, {"INFERENCE_NUM_THREADS": setup.threads}
        self._pipeline = genai.VLMPipeline(self._folder, "CPU", **self._settings)

    def answer(self, prompt: str, picture: str, tokens: int) -> Reply:
        image = openvino.Tensor(np.array(Image.open(picture).convert("RGB"))[None])
        streamer = _Streamer()
        result = self._pipeline.generate(
            prompt, images=[image], generation_config=_greedy(tokens), streamer=streamer
        )
        streamer.reply.prompt_tokens = result.perf_metrics.get_num_input_tokens()
        return streamer.reply

    def together(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        del self._pipeline
        pipeline = genai.ContinuousBatchingPipeline(
            self._folder, genai.SchedulerConfig(), "CPU", self._settings
        )
        handles = [pipeline.add_request(at, prompt, [], _greedy(tokens)) for at, prompt in enumerate(prompts)]
        replies = [Reply() for _ in prompts]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for handle, reply in zip(handles, replies, strict=True):
                while handle.can_read():
                    for output in handle.read().values():
                        for token in output.generated_ids:
                            reply.add(token)
        return replies


def _greedy(tokens: int) -> genai.GenerationConfig:
    return genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, do_sample=False)


class _Streamer(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.reply = Reply()

    def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
        for token in np.atleast_1d(tokens).tolist():
            self.reply.add(token)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass
