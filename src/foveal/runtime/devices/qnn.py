"""Qualcomm's NPU (HTP), through onnxruntime-qnn. On x86 its back end simulates one."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

from foveal.errors import FovealError
from foveal.runtime.devices.compiling import Compiling
from foveal.runtime.devices.sessions import loading, open_session, ort, session_options

_SIMULATED = {"soc_model": "69", "htp_arch": "79"}  # Snapdragon 8 Elite
_CONTEXT = "context.onnx"


@cache
def _registered() -> Any:
    """ONNX Runtime takes a provider's library once in a process."""
    try:
        import onnxruntime_qnn as qnn
    except ImportError as error:
        raise FovealError(f"QNN is not available: {error}. Install the extra foveal[qnn].") from error
    with loading("ONNX Runtime", qnn.get_library_path()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    return qnn


class Qnn(Compiling):
    name = "qnn"
    default_precision = "f16"
    in_f16 = True

    def __init__(self, threads: int | None, unit: str = "") -> None:
        super().__init__(threads)
        qnn = _registered()
        self._devices = [each for each in ort.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
        if not self._devices:
            raise FovealError("The extra foveal[qnn] finds no device here. See docs/devices.md.")
        self._settings = {"backend_path": qnn.get_qnn_htp_path()}
        self._settings |= _SIMULATED if platform.machine().lower() in ("x86_64", "amd64") else {}
        self.compiler = f"{qnn.__version__} {ort.__version__} {platform.machine()}"

    def compile(self, graph: Path, directory: Path) -> None:
        options = self._options()
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(directory / _CONTEXT))
        open_session(graph, options)

    def open_compiled(self, directory: Path) -> Any:
        return open_session(directory / _CONTEXT, self._options())

    def _options(self) -> Any:
        options = session_options(self.threads)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(self._devices, self._settings)
        return options
