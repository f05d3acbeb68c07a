"""Give every matrix product on a CPU the one form whose sums have a fixed order.

XLA hands `(m, k) @ (k, n)` to YNN, which adds the terms in one order. Other forms, such as the transposed ones that
differentiation makes, go to Eigen, which cuts a long sum by the number of threads and by the size of the first cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import mlir

Axes = Sequence[int]
Result = TypeVar("Result")


def with_fixed_matmuls(function: Callable[..., Result], *arguments: object) -> Result:
    """`function(*arguments)`, inside `jit`. Nothing may differentiate the result."""
    program, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    results = core.jaxpr_as_fun(_rewritten(program, {}))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(value: Any, done: dict[int, Any]) -> Any:
    """A program, or an operation's parameter. What has no product stays the same object, which JAX lowers once."""
    if id(value) not in done:
        done[id(value)] = _rewritten_anew(value, done)
    return done[id(value)]


def _rewritten_anew(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, core.Jaxpr):
        equations = [_rewritten_equation(equation, done) for equation in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        inner = _rewritten(value.jaxpr, done)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    if type(value) is tuple:  # the branches of a condition
        items = tuple(_rewritten(item, done) for item in value)
        return value if _are_same(items, value) else items
    return value


def _rewritten_equation(equation: core.JaxprEqn, done: dict[int, Any]) -> core.JaxprEqn:
    if equation.primitive is dot_general_p:
        return equation.replace(primitive=_product)
    params = {name: _rewritten(value, done) for name, value in equation.params.items()}
    return equation if _are_same([*params.values()], [*equation.params.values()]) else equation.replace(params=params)


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))


def _on_cpu(left: jax.Array, right: jax.Array, **params: Any) -> jax.Array:
    result = jax.eval_shape(lambda: dot_general_p.bind(left, right, **params))
    if not jnp.issubdtype(result.dtype, jnp.floating) or not left.size or not right.size:
        return dot_general_p.bind(left, right, **params)
    summed, batched = params["dimension_numbers"]
    wide = jnp.promote_types(result.dtype, jnp.float32)  # kernels for 16 bits differ from processor to processor
    rows = _grouped(left, batched[0], _others(left, *batched[0], *summed[0]), summed[0]).astype(wide)
    columns = _grouped(right, batched[1], summed[1], _others(right, *batched[1], *summed[1])).astype(wide)
    return _batched_product(rows, columns).reshape(result.shape).astype(result.dtype)


def _batched_product(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """`(b, m, k)` and `(b, k, n)` give `(b, m, n)`."""
    if len(rows) == 1:
        return _matmul_with_barriers(rows[0], columns[0])[None]
    if rows.shape[1] == 1 or columns.shape[2] == 1:  # YNN takes no vectors, and XLA's own code no batch of them
        return (rows[..., None] * columns[:, None]).sum(axis=2)
    return _matmul_with_barriers(rows, columns)


def _matmul_with_barriers(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Without the barriers, XLA would fold the transposes of the factors and of the result into the product."""
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(rows) @ barrier(columns))


def _others(array: jax.Array, *axes: int) -> Axes:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _grouped(array: jax.Array, *groups: Axes) -> jax.Array:
    """With one axis for each group of its axes."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


_product = core.Primitive("fixed_product")
_product.def_effectful_abstract_eval(dot_general_p.abstract_eval)
mlir.register_lowering(_product, mlir.lower_fun(dot_general_p.bind, multiple_results=False))
mlir.register_lowering(_product, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
