"""Intel's OpenVINO, on a CPU, a GPU or an NPU."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from foveal.errors import FovealError
from foveal.runtime.devices.backend import Array
from foveal.runtime.devices.compiled import compiled_forms
from foveal.runtime.devices.cpu import InMainMemory
from foveal.runtime.devices.sessions import loading


class OpenVino(InMainMemory):
    name = "openvino"

    def __init__(self, threads: int | None, unit: str = "") -> None:
        super().__init__(threads)
        try:
            with patch.dict(os.environ, CI="true"):  # or importing it reports usage over the network
                import openvino
        except ImportError as error:
            raise FovealError(
                f"OpenVINO is not available: {error}. Install the extra foveal[openvino]."
            ) from error
        self._core, self._unit = openvino.Core(), unit or "CPU"
        found = self._core.available_devices
        if not any(self._unit in (each, each.partition(".")[0], f"{each}.0") for each in found):
            raise FovealError(
                f"OpenVINO finds no {self._unit} here, only {', '.join(found)}. Install its driver, or "
                "choose one of those."
            )
        self.in_f16 = not self._unit.startswith("CPU")
        # Left to itself it takes bf16 on a CPU that has it, and only some of the threads.
        on_cpu = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": self.threads}
        self._settings = {"PERFORMANCE_HINT": "LATENCY", **({} if self.in_f16 else on_cpu)}
        self._compiler = f"openvino-{openvino.__version__.partition('-')[0]}-{self._unit}"

    def open(self, graph: Path, *, busy: bool = False) -> Any:
        with compiled_forms(graph, self._compiler) as directory, loading("OpenVINO", graph):
            settings = self._settings | {
                "CACHE_DIR": str(directory),
                "CACHE_BLOB_ID": "0",
            }  # a moved folder replaces it
            return self._core.compile_model(graph.resolve(), self._unit, settings).create_infer_request()

    def call(self, session: Any, feed: Mapping[str, Array]) -> list[Array]:
        return list(session.infer(dict(feed), share_inputs=True).to_tuple())
