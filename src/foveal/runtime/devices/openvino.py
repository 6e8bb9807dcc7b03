"""Intel's OpenVINO, on a CPU, a GPU or an NPU."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foveal.errors import FovealError
from foveal.runtime.devices.backend import Array
from foveal.runtime.devices.compiling import Compiling
from foveal.runtime.devices.sessions import loading

_BLOB = "compiled.blob"


class OpenVino(Compiling):
    name = "openvino"

    def __init__(self, threads: int | None, unit: str = "") -> None:
        from unittest.mock import patch  # slow to import, and every load imports this module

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
        self._openvino = openvino
        self._blobs: list[Any] = []
        self.compiler = f"{openvino.__version__} {self._core.get_property(self._unit, 'FULL_DEVICE_NAME')}"

    def block_type(self, declared: str) -> str:
        return declared if self.in_f16 else "float32"  # on a CPU it would widen all the blocks at each step

    def compile(self, graph: Path, directory: Path) -> None:
        with loading("OpenVINO", graph):
            model = self._core.read_model(graph)
            for each in model.get_parameters():
                if not self.in_f16 and each.get_element_type() == self._openvino.Type.f16:
                    each.set_element_type(self._openvino.Type.f32)
            model.validate_nodes_and_infer_types()
            blob = self._core.compile_model(model, self._unit, self._settings).export_model()
        (directory / _BLOB).write_bytes(blob.getbuffer())

    def open_compiled(self, directory: Path) -> Any:
        with loading("OpenVINO", directory / _BLOB):
            blob = self._openvino.Tensor(np.memmap(directory / _BLOB, mode="c"), shared_memory=True)
            self._blobs.append(blob)  # a compiled model goes on reading it
            return self._core.import_model(blob, self._unit, self._settings).create_infer_request()

    def call(self, session: Any, feed: Mapping[str, Array]) -> list[Array]:
        return list(session.infer(dict(feed), share_inputs=True).to_tuple())
