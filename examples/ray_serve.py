"""Replicas of Foveal's server on Ray Serve. In this directory:

serve run ray_serve:build replicas=2 threads=4 model=Qwen/Qwen3-VL-2B-Instruct

It also takes device, tower_device, stages and precision, as `foveal.load` does.
"""

import os

from ray import serve

import foveal
from foveal.api.cluster import gpus_needed
from foveal.api.settings import LoadSettings


def build(arguments: dict[str, str]) -> serve.Application:
    loading = {
        "model": arguments.get("model", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        "device": arguments.get("device"),
        "tower_device": arguments.get("tower_device"),
        "stages": int(arguments["stages"]) if "stages" in arguments else None,
        "precision": arguments.get("precision"),
        "threads": int(arguments.get("threads", 1)),
    }
    key = os.environ.get("FOVEAL_API_KEY")

    def app():  # each replica calls it once
        return foveal.create_app(foveal.load(**loading), api_key=key)

    @serve.deployment(
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": loading["threads"], "num_gpus": gpus_needed(LoadSettings(**loading))},
        max_ongoing_requests=8,  # a full batch; the router then turns to another replica
        max_queued_requests=64,  # past these, Serve answers 503
        graceful_shutdown_timeout_s=300,
    )
    @serve.ingress(app)
    class Foveal:
        pass

    return Foveal.bind()
