"""Translate a JAX function of arrays into ONNX nodes, one primitive at a time.

This covers the primitives of the built-in models, with any number of rows and any width of lists. jax2onnx 0.20 fails
on a recurrent layer over lists of any width, and brings 30 more packages.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from tensorspan.bridge._base.onnx_graph import END, Graph, Value

from .._base.errors import JobError

Size = Any  # an integer, or one of JAX's symbolic sizes


def _unary(kind: str) -> Callable[[Value], Value]:
    return lambda x: x.op(kind)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
    "max": lambda x, y: x.op("Max", y),
    "min": lambda x, y: x.op("Min", y),
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "select_n": lambda condition, otherwise, value: value.keep(condition, otherwise),
    "stop_gradient": lambda x: x,
    "neg": _unary("Neg"),
    "exp": _unary("Exp"),
    "sqrt": _unary("Sqrt"),
    "tanh": _unary("Tanh"),
    "logistic": _unary("Sigmoid"),
}
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}  # each with its body's key
SIZE_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Operand(NamedTuple):
    """A tensor that may still have to be broadcast to its shape in JAX. Elementwise nodes do that by themselves."""

    value: Value
    is_expanded: bool = True


class Translator:
    """Adds jaxprs to a graph. `sizes` has each symbolic size, as an int64 vector of one element."""

    def __init__(self, graph: Graph, sizes: Mapping[str, Value]) -> None:
        self._graph = graph
        self._sizes = sizes

    def call(self, closed: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        results = self._inline(closed, list(map(Operand, arguments)))
        return [self._expanded(result, aval.shape) for result, aval in zip(results, closed.out_avals, strict=True)]

    def _inline(self, closed: ClosedJaxpr, arguments: Sequence[Operand]) -> list[Operand]:
        jaxpr = closed.jaxpr
        constants = [Operand(self._graph.constant(constant)) for constant in closed.consts]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Operand:
            dtype = variable.aval.dtype
            if isinstance(variable, Literal):
                return Operand(self._graph.constant(variable.val, dtype))
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._translate(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _translate(self, equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        """Add the ONNX nodes for one JAX primitive, and return its results.

        A broadcast only adds axes of size 1, since ONNX's elementwise operators broadcast by themselves. Such an
        operand is expanded to its full shape when another primitive needs it.
        """
        name = equation.primitive.name
        if name in CALLS:
            return self._inline(equation.params[CALLS[name]], operands)
        shapes: list[Sequence[Size]] = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
        result: Any = equation.outvars[0].aval
        if name in ELEMENTWISE:
            is_expanded = any(
                o.is_expanded and shape == result.shape for o, shape in zip(operands, shapes, strict=True)
            )
            return [Operand(ELEMENTWISE[name](*(operand.value for operand in operands)), is_expanded)]
        if name == "convert_element_type":
            return [operands[0]._replace(value=operands[0].value.astype(result.dtype))]
        if name == "broadcast_in_dim":
            (operand,), (shape,) = operands, shapes
            kept = equation.params["broadcast_dimensions"]
            added = [axis for axis in range(result.ndim) if axis not in kept]
            is_expanded = operand.is_expanded and math.prod(shape) == math.prod(result.shape)
            return [Operand(operand.value.unsqueeze(*added), is_expanded)]
        rule = getattr(self, f"_{name}_rule", None)
        if rule is None:
            raise JobError(
                f'the model uses {name!r}, which has no translation to ONNX. Export it with the format "jax".'
            )
        values = [self._expanded(operand, shape) for operand, shape in zip(operands, shapes, strict=True)]
        results = rule(*values, input_shapes=shapes, result=result, **equation.params)
        return list(map(Operand, [results] if isinstance(results, Value) else results))

    def _expanded(self, operand: Operand, shape: Sequence[Size]) -> Value:
        return operand.value if operand.is_expanded else operand.value.op("Expand", self._shape(shape))

    def _shape(self, sizes: Sequence[Size]) -> Value:
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self._graph.constant(sizes, np.int64)
        return self._graph.concatenate([self._size(ast.parse(str(size), mode="eval").body) for size in sizes], axis=0)

    def _size(self, expression: ast.expr) -> Value:
        """Compute a symbolic size from the way that JAX prints it, such as `batch*width0 + 1`."""
        if isinstance(expression, ast.Name):
            return self._sizes[expression.id]
        if isinstance(expression, ast.BinOp):
            return SIZE_OPERATORS[type(expression.op)](self._size(expression.left), self._size(expression.right))
        return self._graph.constant([ast.literal_eval(expression)], np.int64)

    # Each rule is named after its primitive, and takes the primitive's operands and parameters.

    def _dim_as_value_rule(self, *, dim: Size, result: Any, **_: Any) -> Value:
        return self._shape([dim]).squeeze(0).astype(result.dtype)

    def _iota_rule(self, *, dimension: int, result: Any, **_: Any) -> Value:
        counts = self._graph.arange(self._shape([result.shape[dimension]])).astype(result.dtype)
        others = [axis for axis in range(result.ndim) if axis != dimension]
        return counts.unsqueeze(*others).op("Expand", self._shape(result.shape))

    def _reshape_rule(self, x: Value, *, result: Any, dimensions: Sequence[int] | None, **_: Any) -> Value:
        return (x if dimensions is None else _transposed(x, dimensions)).reshape(self._shape(result.shape))

    def _squeeze_rule(self, x: Value, *, dimensions: Sequence[int], **_: Any) -> Value:
        return x.squeeze(*dimensions)

    def _transpose_rule(self, x: Value, *, permutation: Sequence[int], **_: Any) -> Value:
        return _transposed(x, permutation)

    def _concatenate_rule(self, *parts: Value, dimension: int, **_: Any) -> Value:
        return self._graph.concatenate(parts, dimension)

    def _stack_rule(self, *parts: Value, axis: int, **_: Any) -> Value:
        return self._graph.concatenate([part.unsqueeze(axis) for part in parts], axis)

    def _split_rule(self, x: Value, *, sizes: Sequence[int], axis: int, **_: Any) -> list[Value]:
        return self._graph.node("Split", [x, self._shape(sizes)], [x.dtype] * len(sizes), axis=axis)

    def _unstack_rule(self, x: Value, *, axis: int, input_shapes: Any, **_: Any) -> list[Value]:
        return [part.squeeze(axis) for part in x.split(input_shapes[0][axis], axis)]

    def _slice_rule(
        self, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any, input_shapes: Any, **_: Any
    ) -> Value:
        stops = [END if stop == size else stop for stop, size in zip(limit_indices, input_shapes[0], strict=True)]
        steps = strides or [1] * len(stops)
        return x.op("Slice", *map(self._shape, (start_indices, stops, range(len(stops)), steps)))

    def _pad_rule(self, x: Value, fill: Value, *, padding_config: Any, **_: Any) -> Value:
        before, after, between = zip(*padding_config, strict=True)
        assert not any(between)
        return x.op("Pad", self._shape([*before, *after]), fill)

    def _reduce_sum_rule(self, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
        return x.op("ReduceSum", self._shape(axes), keepdims=0, noop_with_empty_axes=1)

    def _reduce_max_rule(self, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
        return x.op("ReduceMax", self._shape(axes), keepdims=0, noop_with_empty_axes=1)

    def _gather_rule(
        self, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Any, input_shapes: Any, **_: Any
    ) -> Value:
        """Take indices, or one slice, along one axis, with the whole of every other axis."""
        (axis,) = dimension_numbers.start_index_map
        assert all(size == input_shapes[0][other] for other, size in enumerate(slice_sizes) if other != axis)
        if not dimension_numbers.collapsed_slice_dims:
            return x.op("Gather", indices + np.arange(slice_sizes[axis]), axis=axis)
        assert dimension_numbers.offset_dims[:axis] == tuple(range(axis))
        return x.op("Gather", indices.squeeze(-1), axis=axis)

    def _dot_general_rule(
        self, x: Value, y: Value, *, dimension_numbers: Any, input_shapes: Any, result: Any, **_: Any
    ) -> Value:
        """Bring the operands into the form `(*batch, rows, inner) @ (*batch, inner, columns)`."""
        (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
        x_shape, y_shape = input_shapes
        x_free = [axis for axis in range(len(x_shape)) if axis not in (*x_inner, *x_batch)]
        y_free = [axis for axis in range(len(y_shape)) if axis not in (*y_inner, *y_batch)]
        x = _transposed(x, [*x_batch, *x_free, *x_inner])
        y = _transposed(y, [*y_batch, *y_inner, *y_free])
        if len(x_free) == len(x_inner) == len(y_free) == 1:
            return x.op("MatMul", y)
        batch = [x_shape[axis] for axis in x_batch]
        rows, inner = (math.prod(x_shape[axis] for axis in axes) for axes in (x_free, x_inner))
        columns = math.prod(y_shape[axis] for axis in y_free)
        x = x.reshape(self._shape([*batch, rows, inner]))
        y = y.reshape(self._shape([*batch, inner, columns]))
        return x.op("MatMul", y).reshape(self._shape(result.shape))

    def _scan_rule(
        self, *operands: Value, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, reverse: bool, **_: Any
    ) -> list[Value]:
        constants, carried_and_scanned = operands[:num_consts], operands[num_consts:]
        arguments = [self._graph.placeholder(operand.dtype) for operand in carried_and_scanned]
        with self._graph.subgraph(arguments) as body:
            body.results = self.call(jaxpr, [*constants, *arguments])
        scanned = len(arguments) - num_carry
        return self._graph.node(
            "Scan",
            carried_and_scanned,
            [result.dtype for result in body.results],
            body=body.proto,
            num_scan_inputs=scanned,
            scan_input_directions=[int(reverse)] * scanned,
            scan_output_directions=[int(reverse)] * (len(body.results) - num_carry) or None,
        )


def _transposed(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else x.op("Transpose", perm=list(map(int, order)))
