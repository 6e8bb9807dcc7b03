"""Builds one ONNX graph. It plans where each weight goes in the data file, without reading any weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray

from foveal.checkpoint.tensors import Tensors
from foveal.checkpoint.weight import Floats, Weight
from foveal.errors import ModelError
from foveal.graph.data import Pending, Place
from foveal.graph.fusion import fuse
from foveal.graph.patterns import CONTRIB
from foveal.graph.rounded import Probe, Rounded
from foveal.graph.shortcuts import Shortcut
from foveal.manifest import tuned
from foveal.options import Form, Precision

Value = ir.Value
Shape = Sequence[int | str]

FUSED = CONTRIB
_OPSETS = {"": 23, FUSED: 1}
_IR_VERSION = 11
_ALIGNMENT = 64  # ONNX Runtime maps the data file, and its kernels load whole cache lines
_SETTING_OF_AXIS = {"patches": "rows", "frames": "rows", "features": "tokens", "wanted": "batch"}


class Graph:
    """An ONNX graph under construction. It cannot run until its `pending` weights have been written.

    A static (fixed-shape) graph has `settings`. They give the sizes of its named axes, and layers add to
    them whatever the host must compute. A `wide` graph has f32 activations, even if its weights are f16.

    Calibration runs a `probing` graph, whose products stay in f32 and are listed in `probes`. The weights
    that it has `rounded` are then stored in place of plainly rounded ones.
    """

    def __init__(
        self,
        path: Path,
        tensors: Tensors,
        precision: Precision,
        form: Form,
        *,
        weights_of: str | None = None,
        settings: Mapping[str, Any] | None = None,
        wide: bool = False,
        probing: bool = False,
        rounded: Mapping[str, Rounded] | None = None,
    ) -> None:
        self.data_bytes = 0
        self.pending: list[Pending] = []
        self.path = path
        self.tensors = tensors
        self.precision = precision
        self.quantised = precision in ("int8", "int4")
        self.probing = probing
        self.probes: list[Probe] = []
        self.rounded = rounded or {}
        # The checkpoint's quantised tensors that are stored with their own codes, and those stored as floats.
        self.kept: set[str] = set()
        self.in_floats: set[str] = set()
        self.form = form
        self.static = form == "static"
        self.settings = dict(settings or {})
        self.stored = np.dtype(np.float16 if form == "cuda" else np.float32)  # of scales, gains and biases
        self.dtype = np.dtype(np.float32) if wide else self.stored  # of the activations
        self._data = data_file(path.with_name(weights_of or path.name))
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name=path.stem)
        self._shortcuts: list[Shortcut] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}

    def size(self, axis: str) -> int:
        """The size of a named axis in a static graph."""
        return int(self.settings[_SETTING_OF_AXIS.get(axis, axis)])

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        value = ir.val(name, _onnx_type(dtype), self._shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Shape) -> None:
        value.name = name
        self.annotate(value, dtype, shape)
        self._graph.outputs.append(value)

    def annotate(self, value: Value, dtype: DTypeLike, shape: Shape) -> None:
        """State a type and a shape that ONNX Runtime could not infer."""
        value.dtype, value.shape = _onnx_type(dtype), self._shape(shape)

    def op(self, kind: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        return self.ops(kind, *inputs, count=1, domain=domain, **attributes)[0]

    def ops(
        self, kind: str, *inputs: Value | None, count: int, domain: str = "", **attributes: Any
    ) -> Sequence[Value]:
        """A node with `count` outputs."""
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=count)
        self._graph.append(node)
        return node.outputs

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", x, to=_onnx_type(dtype).value)

    def reshape(self, x: Value, *shape: int) -> Value:
        """Reshape as ONNX does: a 0 keeps that axis's size, and a -1 is inferred."""
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def split(self, x: Value, *widths: int) -> Sequence[Value]:
        return self.ops("Split", x, self.constant(widths, np.int64), count=len(widths), axis=-1)

    def slice(self, x: Value, start: int, stop: int, *, axis: int) -> Value:
        return self.op("Slice", x, *(self.constant([each], np.int64) for each in (start, stop, axis)))

    def plus(self, x: Value, offset: Value | None) -> Value:
        return x if offset is None else self.op("Add", x, offset)

    def times(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.op("Mul", x, self.constant(factor, self.dtype))

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> Value:
        """A small array, kept in the graph's own file."""
        array = np.asarray(values, dtype)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._register(ir.tensor(array, name=f"constant_{len(self._constants)}"))
        return self._constants[key]

    def store(
        self, chunks: Iterable[Sequence[NDArray[Any]]], *forms: tuple[str, Sequence[int], DTypeLike]
    ) -> list[Value]:
        """Add an initializer for each (name, shape, dtype). Each item of `chunks` has a piece of each."""
        file, places, values = self._data, [], []
        for name, shape, dtype in forms:
            places.append(
                place := Place(name, shape, np.dtype(dtype), self.data_bytes + -self.data_bytes % _ALIGNMENT)
            )
            self.data_bytes = place.offset + place.length
            where = (file.name, place.offset, place.length, _onnx_type(dtype))
            values.append(self._register(ir.ExternalTensor(*where, shape=ir.Shape(shape), name=name)))
        self.pending.append(Pending(file, places, chunks))
        return values

    def floats(self, weight: Weight, dtype: DTypeLike | None = None) -> Value:
        """Store a weight unquantised. Without a `dtype`, the result has the type of the activations."""
        kind = self.stored if dtype is None else np.dtype(dtype)
        self.in_floats.update(weight.sources)

        def chunks() -> Iterator[list[NDArray[Any]]]:
            for rows in weight.chunks():
                yield [narrow(weight.name, rows, kind)]

        (value,) = self.store(chunks(), (weight.name, weight.shape, kind))
        return self.widened(value) if dtype is None else value

    def widened(self, stored: Value) -> Value:
        """Cast a stored weight to the type of the activations, if that differs."""
        return stored if self.stored == self.dtype else self.cast(stored, self.dtype)

    def parameter(self, name: str, *shape: int) -> Value:
        """A tensor of the checkpoint, unquantised."""
        return self.floats(self.tensors.take(name, *shape))

    def adopt(self, nodes: Iterable[ir.Node], initializers: Iterable[Value]) -> None:
        self._graph.extend(nodes)
        for value in initializers:
            self._graph.register_initializer(value)

    def explain(self, value: Value, advice: str) -> None:
        """Name the node that makes `value` after `advice`, so ONNX Runtime quotes that if the node fails."""
        node = value.producer()
        assert node is not None
        node.name = advice

    def offer(self, shortcut: Shortcut) -> None:
        """Record that one of the CPU kernels could replace the nodes that were just added."""
        self._shortcuts.append(shortcut)

    def save(self) -> None:
        """Save the portable graph, and beside it a fused one if Foveal's CPU kernels can run it."""
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="foveal")
        ir.save(model, self.path)
        if self.form != "cuda" and self._shortcuts and fuse(model, self._shortcuts):
            ir.save(model, tuned(self.path), format="protobuf")

    def _shape(self, axes: Shape) -> ir.Shape:
        return ir.Shape([self.size(each) if self.static and isinstance(each, str) else each for each in axes])

    def _register(self, tensor: ir.TensorProtocol) -> Value:
        value = ir.val(tensor.name, tensor.dtype, list(tensor.shape.numpy()), const_value=tensor)
        self._graph.register_initializer(value)
        return value


def data_file(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


def narrow(name: str, values: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="raise"):
        try:
            return values.astype(dtype, copy=False)
        except FloatingPointError as error:
            raise ModelError(
                f"The tensor {name} is too large for {dtype}. Use f32 or int8 on a CPU."
            ) from error


def _onnx_type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
