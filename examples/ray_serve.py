"""Replicas of Foveal's server on Ray Serve. In this directory:

serve run ray_serve:build replicas=2 threads=4 model=Qwen/Qwen3-VL-2B-Instruct
"""

import os

from ray import serve

import foveal


def build(arguments: dict[str, str]) -> serve.Application:
    model, device = arguments.get("model", "HuggingFaceTB/SmolVLM-256M-Instruct"), arguments.get("device")
    threads, key = int(arguments.get("threads", 1)), os.environ.get("FOVEAL_API_KEY")

    def app():  # each replica calls it once
        return foveal.create_app(foveal.load(model, device=device, threads=threads), api_key=key)

    @serve.deployment(
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": threads, "num_gpus": int(device == "cuda")},
        max_ongoing_requests=8,  # a full batch; the router then turns to another replica
        max_queued_requests=64,  # past these, Serve answers 503
        graceful_shutdown_timeout_s=300,
    )
    @serve.ingress(app)
    class Foveal:
        pass

    return Foveal.bind()
