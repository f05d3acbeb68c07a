"""Build an ONNX graph from expressions that read like NumPy's, and save it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

TEXT = np.dtype(object)
END = np.iinfo(np.int64).max
OPSETS = {"": 20, "ai.onnx.ml": 4, "com.microsoft": 1}
IR_VERSION = 9
PREFIX = "tensorspan:"  # This keeps the names of nodes apart from those of columns.

# A protobuf message holds under 2 GiB. Above this many bytes of constants, the large ones go into a second file.
MAX_INLINE_BYTES = 1 << 30
MIN_EXTERNAL_BYTES = 1 << 12
ALIGNMENT = 1 << 16  # ONNX Runtime can map aligned data into memory, and needn't copy it.
WRITE_BYTES = 1 << 26

Shape = Sequence[int | str | None]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. An operand that is not a `Value` becomes a constant of this one's dtype."""

    graph: Graph
    name: str
    dtype: np.dtype

    def op(self, kind: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any) -> Value:
        """Apply an operator to this tensor and `others`. The result has this one's dtype by default."""
        (result,) = self.graph.node(kind, [self, *others], [self.dtype if dtype is None else dtype], **attributes)
        return result

    def elementwise(self, kind: str, other: Any, dtype: DTypeLike | None = None) -> Value:
        return self.op(kind, self.graph.value_of(other, self.dtype), dtype=dtype)

    def __add__(self, other: Any) -> Value:
        return self.elementwise("StringConcat" if self.dtype == TEXT else "Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.elementwise("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.elementwise("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.elementwise("Div", other)

    def __lt__(self, other: Any) -> Value:
        return self.elementwise("Less", other, bool)

    def __le__(self, other: Any) -> Value:
        return self.elementwise("LessOrEqual", other, bool)

    def __gt__(self, other: Any) -> Value:
        return self.elementwise("Greater", other, bool)

    def __ge__(self, other: Any) -> Value:
        return self.elementwise("GreaterOrEqual", other, bool)

    def __and__(self, other: Any) -> Value:
        return self.elementwise("And", other)

    def __or__(self, other: Any) -> Value:
        return self.elementwise("Or", other)

    def __invert__(self) -> Value:
        return self.op("Not")

    def __abs__(self) -> Value:
        return self.op("Abs")

    def equals(self, other: Any) -> Value:
        return self.elementwise("Equal", other, bool)

    def is_nan(self) -> Value:
        return self.op("IsNaN", dtype=bool)

    def floor(self) -> Value:
        return self.op("Floor")

    def clip(self, low: Any, high: Any) -> Value:
        return self.elementwise("Max", low).elementwise("Min", high)

    def astype(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else self.op("Cast", dtype=dtype, to=element_type(dtype))

    def replace(self, where: Value, replacement: Any) -> Value:
        """Return `replacement` where the condition holds, and this tensor elsewhere."""
        return where.op("Where", self.graph.value_of(replacement, self.dtype), self, dtype=self.dtype)

    def keep(self, where: Value, fill: Any) -> Value:
        """Return this tensor where the condition holds, and `fill` elsewhere."""
        return where.op("Where", self, self.graph.value_of(fill, self.dtype), dtype=self.dtype)

    def take_from(self, table: np.ndarray) -> Value:
        """Use these integers as indices into the first axis of a constant."""
        return self.graph.constant(table).op("Gather", self)

    def look_up(self, keys: Sequence[Any] | np.ndarray, values: np.ndarray, default: Any) -> Value:
        """Map each element to the value of the key that equals it, or else to `default`."""
        return self.op(
            "LabelEncoder",
            dtype=values.dtype,
            domain="ai.onnx.ml",
            keys_tensor=numpy_helper.from_array(np.asarray(keys, self.dtype)),
            values_tensor=numpy_helper.from_array(values),
            default_tensor=numpy_helper.from_array(np.array([default], values.dtype)),
        )

    def sum(self, axis: int, keepdims: bool = False) -> Value:
        return self.op("ReduceSum", [axis], keepdims=int(keepdims))

    def cumsum(self, axis: int, reverse: bool = False) -> Value:
        return self.op("CumSum", axis, reverse=int(reverse))

    def reshape(self, shape: Any) -> Value:
        return self.op("Reshape", shape, allowzero=1)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.op("Squeeze", axes) if axes else self

    def slice(self, axis: int, start: int, stop: int = END, step: int = 1) -> Value:
        return self.op("Slice", [start], [stop], [axis], [step])

    def split(self, count: int, axis: int) -> list[Value]:
        if count == 1:
            return [self]
        return self.graph.node("Split", [self], [self.dtype] * count, axis=axis, num_outputs=count)

    def shape(self, start: int = 0, end: int | None = None) -> Value:
        """Return the sizes of the axes from `start` to `end`, as an int64 vector."""
        return self.op("Shape", dtype=np.int64, start=start, end=end)

    def padded(self, fill: Any, count: int = 1) -> Value:
        """Append `count` elements of `fill` along the last axis, even if that is empty."""
        shape = self.graph.concatenate([self.shape(end=-1), [count]], axis=0)
        return self.graph.concatenate([self, self.graph.full(shape, fill, self.dtype)], axis=-1)


class Graph:
    """The nodes, constants and inputs of one model."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._numbers = itertools.count()

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        value = Value(self, name, np.dtype(dtype))
        self._inputs.append(_declaration(value, shape))
        return value

    def placeholder(self, dtype: DTypeLike) -> Value:
        """Make a new name, for a node's result or a subgraph's argument."""
        return Value(self, f"{PREFIX}{next(self._numbers)}", np.dtype(dtype))

    def constant(self, array: Any, dtype: DTypeLike | None = None) -> Value:
        """Add a constant. Its memory isn't read until the graph is saved, so it may be a mapped file."""
        array = np.asarray(array, dtype)
        value = self.placeholder(array.dtype)
        self._constants[value.name] = array
        return value

    def value_of(self, operand: Any, dtype: DTypeLike | None = None) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, dtype)

    def node(
        self, kind: str, inputs: Sequence[Any], dtypes: Sequence[DTypeLike], domain: str = "", **attributes: Any
    ) -> list[Value]:
        """Add a node with a result for each of `dtypes`. An input that is None is left out."""
        names = ["" if operand is None else self.value_of(operand).name for operand in inputs]
        results = [self.placeholder(dtype) for dtype in dtypes]
        result_names = [result.name for result in results]
        self._nodes.append(helper.make_node(kind, names, result_names, domain=domain, **attributes))
        return results

    def concatenate(self, parts: Sequence[Any], axis: int) -> Value:
        first, *others = map(self.value_of, parts)
        return first.op("Concat", *others, axis=axis) if others else first

    def full(self, shape: Any, fill: Any, dtype: DTypeLike) -> Value:
        return self.constant(fill, dtype).op("Expand", shape)

    def arange(self, size: Value) -> Value:
        """Count from 0 up to a size, which is an int64 vector of one element."""
        return self.constant(0, np.int64).op("Range", size.squeeze(0), 1)

    @contextlib.contextmanager
    def subgraph(self, arguments: Sequence[Value] = (), scalars: int = 0) -> Iterator[Subgraph]:
        """Collect the block's nodes as the body of an `If`, a `Loop` or a `Scan`. The block sets its `results`.

        The first `scalars` arguments are declared as such, which a `Loop` needs for its counter and its condition.
        """
        outer = self._nodes
        self._nodes = []
        body = Subgraph()
        yield body
        results = [result.op("Identity") for result in body.results]  # A body can't return an outer tensor itself.
        inputs = [_declaration(value, () if index < scalars else None) for index, value in enumerate(arguments)]
        outputs = [_declaration(value, None) for value in results]
        body.proto = helper.make_graph(self._nodes, f"{PREFIX}{next(self._numbers)}", inputs, outputs)
        self._nodes = outer

    def save(self, path: Path, outputs: Mapping[str, tuple[Value, Shape]]) -> None:
        """Write the model to `path`, and large constants beside it if they don't fit into one file."""
        nodes = [
            *self._nodes,
            *(helper.make_node("Identity", [value.name], [name]) for name, (value, _) in outputs.items()),
        ]
        declared = [_declaration(Value(self, name, value.dtype), shape) for name, (value, shape) in outputs.items()]
        used = set(_names_read(nodes))
        constants = {name: array for name, array in self._constants.items() if name in used}
        tensors = []
        if sum(array.nbytes for array in constants.values()) > MAX_INLINE_BYTES:
            large = [
                name for name, array in constants.items() if array.nbytes >= MIN_EXTERNAL_BYTES and array.dtype != TEXT
            ]
            tensors += _write_external(
                path.with_name(f"{path.name}.data"), {name: constants.pop(name) for name in large}
            )
        tensors += [numpy_helper.from_array(array, name) for name, array in constants.items()]
        graph = helper.make_graph(nodes, "tensorspan", self._inputs, declared, tensors)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tensorspan")
        path.write_bytes(model.SerializeToString())


class Subgraph:
    results: Sequence[Value]
    proto: onnx.GraphProto


def element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declaration(value: Value, shape: Shape | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), shape)


def _names_read(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g.node)


def _write_external(path: Path, arrays: Mapping[str, np.ndarray]) -> list[onnx.TensorProto]:
    """Write the arrays to one file, a piece at a time, and return the tensors that refer to them."""
    tensors = []
    with open(path, "wb") as file:
        for name, array in arrays.items():
            offset = file.seek(-file.tell() % ALIGNMENT, 1)
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, len(data), WRITE_BYTES):
                file.write(data[start : start + WRITE_BYTES].data)
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
    return tensors
