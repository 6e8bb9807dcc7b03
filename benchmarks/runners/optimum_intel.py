"""OpenVINO through optimum-intel, for the models that openvino-genai does not load."""

from typing import Any

from optimum.intel import OVModelForVisualCausalLM

from benchmarks.runners import Setup, generating


class Loaded(generating.Loaded):
    def _load(self, setup: Setup) -> Any:
        settings = {"INFERENCE_NUM_THREADS": setup.threads}
        return OVModelForVisualCausalLM.from_pretrained(setup.folder, ov_config=settings)
