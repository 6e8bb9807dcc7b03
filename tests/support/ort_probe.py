"""Runs ort_probe.cpp's operator on the installed ONNX Runtime.

    python ort_probe.py LIBRARY [FAULTS]

Without FAULTS it raises if the operator misbehaves. FAULTS is a JSON list of calls that each introduce one
fault. It then prints those that went unnoticed. A fault may crash the process, so each runs in a fork.
"""

import ctypes
import json
import os
import resource
import signal
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException

FEED = {
    "x": np.arange(6, dtype=np.float32).reshape(2, 3),
    "signed": np.zeros(2, np.int8),
    "integers": np.zeros(3, np.int32),
    "halves": np.zeros(4, np.float16),
}


def model(*, optional):
    """With the optional input given or left empty."""
    x, *others = (ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in FEED.items())
    weight = ir.val("weight", ir.DataType.UINT8, const_value=ir.tensor(np.uint8([200]), name="weight"))
    inputs = [x, weight, *others, x if optional else None]
    node = ir.node("Probe", inputs, {"scale": 0.5, "shift": -7}, domain="probe", num_outputs=2)
    for value, dtype in zip(node.outputs, (ir.DataType.FLOAT, ir.DataType.INT32), strict=True):
        value.name, value.dtype = dtype.name, dtype
    opsets = {"": 23, "probe": 1}
    graph = ir.Graph(
        [x, *others], node.outputs, nodes=[node], initializers=[weight], opset_imports=opsets, name="probe"
    )
    return ir.to_proto(ir.Model(graph, ir_version=11)).SerializeToString()


MODELS = {optional: model(optional=optional) for optional in (False, True)}


def check(path, library):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.register_custom_ops_library(path)
    for optional, serialised in MODELS.items():
        session = ort.InferenceSession(serialised, options, ["CPUExecutionProvider"], enable_fallback=False)
        y, counts = session.run(None, FEED)
        assert y.tolist() == (FEED["x"] * 0.5 - 7 + 200).tolist()
        assert counts.tolist() == [6, 1, 2, 3, 4, 6 if optional else 0]
        try:
            session.run(None, FEED | {"x": np.zeros(0, np.float32)})
        except RuntimeException as error:
            assert "the probe's input is empty" in str(error)
        else:
            raise AssertionError("The kernel's error was lost.")
        assert library.count_live_kernels() == 1
        del session
        assert library.count_live_kernels() == 0


def passes_despite(fault, path, library):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.alarm(20)
        if fault:
            library[fault[0]](*fault[1:])
        check(path, library)
        os._exit(0)
    finally:
        os._exit(1)


def main(path, faults=None):
    library = ctypes.CDLL(path)
    if faults is None:
        check(path, library)
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        assert passes_despite(None, path, library)
        print(json.dumps([each for each in json.loads(faults) if passes_despite(each, path, library)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
