"""Where graphs run, and where their arrays live."""

from foveal.options import Device
from foveal.runtime.devices.backend import Backend
from foveal.runtime.devices.cpu import Cpu
from foveal.runtime.devices.cuda import Cuda
from foveal.runtime.devices.openvino import OpenVino
from foveal.runtime.devices.qnn import Qnn

BACKENDS: dict[Device, type[Backend]] = {"cpu": Cpu, "cuda": Cuda, "qnn": Qnn, "openvino": OpenVino}
