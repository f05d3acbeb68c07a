"""Rewrite every matrix product on a CPU into the one form that is summed in a fixed order.

XLA hands `(m, k) @ (k, n)` to YNN, which always adds the terms in the same order. Other forms, such as the transposed
products that differentiation creates, go to Eigen, which splits a long sum according to the number of threads and the
size of the L1 cache.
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
    """Call `function(*arguments)` inside `jit`, with its products rewritten. The result can't be differentiated."""
    program, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    results = core.jaxpr_as_fun(_rewrite(program, {}))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewrite(value: Any, cache: dict[int, Any]) -> Any:
    """Replace each `dot_general` in a jaxpr or in an equation's parameter. `cache` caches the results by object id.

    A value without a product stays the same object, so that JAX lowers it only once.
    """
    if id(value) not in cache:
        cache[id(value)] = _rewrite_uncached(value, cache)
    return cache[id(value)]


def _rewrite_uncached(value: Any, cache: dict[int, Any]) -> Any:
    if isinstance(value, core.Jaxpr):
        equations = [_rewrite_equation(equation, cache) for equation in value.eqns]
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        inner = _rewrite(value.jaxpr, cache)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    if type(value) is tuple:  # the branches of a `cond`
        items = tuple(_rewrite(item, cache) for item in value)
        return value if _are_same(items, value) else items
    return value


def _rewrite_equation(equation: core.JaxprEqn, cache: dict[int, Any]) -> core.JaxprEqn:
    if equation.primitive is dot_general_p:
        return equation.replace(primitive=_product)
    params = {name: _rewrite(value, cache) for name, value in equation.params.items()}
    return equation if _are_same([*params.values()], [*equation.params.values()]) else equation.replace(params=params)


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))


def _lower_on_cpu(left: jax.Array, right: jax.Array, **params: Any) -> jax.Array:
    """Lower a `dot_general` to a plain batched product, by transposing and reshaping its operands."""
    result = jax.eval_shape(lambda: dot_general_p.bind(left, right, **params))
    if not jnp.issubdtype(result.dtype, jnp.floating) or not left.size or not right.size:
        return dot_general_p.bind(left, right, **params)
    (left_contracted, right_contracted), (left_batch, right_batch) = params["dimension_numbers"]
    left_free = _other_axes(left, *left_batch, *left_contracted)
    right_free = _other_axes(right, *right_batch, *right_contracted)
    dtype = jnp.promote_types(result.dtype, jnp.float32)  # 16-bit kernels differ between processors
    rows = _merge_axes(left, left_batch, left_free, left_contracted).astype(dtype)
    columns = _merge_axes(right, right_batch, right_contracted, right_free).astype(dtype)
    return _batched_product(rows, columns).reshape(result.shape).astype(result.dtype)


def _batched_product(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Multiply `(b, m, k)` by `(b, k, n)`, giving `(b, m, n)`."""
    if len(rows) == 1:
        return _matmul_with_barriers(rows[0], columns[0])[None]
    # YNN doesn't handle matrix-vector products, and XLA's own code doesn't handle a batch of them.
    if rows.shape[1] == 1 or columns.shape[2] == 1:
        return (rows[..., None] * columns[:, None]).sum(axis=2)
    return _matmul_with_barriers(rows, columns)


def _matmul_with_barriers(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Multiply between barriers, so that XLA can't fold a transpose of an operand or of the result into the product."""
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(rows) @ barrier(columns))


def _other_axes(array: jax.Array, *axes: int) -> Axes:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _merge_axes(array: jax.Array, *groups: Axes) -> jax.Array:
    """Transpose and reshape an array so that each group of axes becomes one axis."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


_product = core.Primitive("fixed_product")
_product.def_effectful_abstract_eval(dot_general_p.abstract_eval)
mlir.register_lowering(_product, mlir.lower_fun(dot_general_p.bind, multiple_results=False))
mlir.register_lowering(_product, mlir.lower_fun(_lower_on_cpu, multiple_results=False), platform="cpu")
