"""Find out how an optimizer treats the rows of a table, by tracing it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import jax
import optax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .._nn.embedding import declared_tables, replace_tables
from .._nn.types import PyTree

SENTINEL_ROWS = 1_000_003  # a size that no other axis is likely to have
ELEMENT_WISE = frozenset(
    {"abs", "add", "add_any", "clamp", "convert_element_type", "copy", "div", "exp", "integer_pow", "is_finite"}
    | {"log", "max", "min", "mul", "neg", "pow", "rsqrt", "select_n", "sign", "sqrt", "square", "sub", "tanh"}
    | {"and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or"}
)
CALLS = frozenset({"jit", "pjit", "closed_call", "custom_jvp_call"})


def tables_of_leaves(function: Callable[[PyTree], PyTree], params: PyTree) -> list[int | None]:
    """For each leaf of `function(params)`, return the index of the table whose rows it mirrors, or None.

    Such a leaf, as in an optimizer's state, is recognized by growing when the table does. That works for any optimizer.
    """

    def shapes(sizes: Mapping[int, int]) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(function, resized(params, sizes)))]

    base = shapes({})
    table_of_leaf: list[int | None] = [None] * len(base)
    for index, table in enumerate(declared_tables(params)):
        grown = shapes({index: len(table.weight) + 1})
        for leaf, shape in enumerate(base):
            if shape != grown[leaf]:
                table_of_leaf[leaf] = index
    return table_of_leaf


def is_row_wise(optimizer: optax.GradientTransformation, params: PyTree, tables: Collection[int]) -> bool:
    """Tell whether it is certain that, in the optimizer, no row of `tables` affects another row or parameter."""
    params = resized(params, dict.fromkeys(tables, SENTINEL_ROWS))
    traced = jax.make_jaxpr(lambda x, state: optimizer.update(x, state, x))
    return _is_row_wise_jaxpr(traced(params, jax.eval_shape(optimizer.init, params)).jaxpr)


def resized(params: PyTree, sizes: Mapping[int, int]) -> PyTree:
    """Replace the declared tables whose indices are in `sizes` by abstract arrays with that many rows."""
    tables = declared_tables(params)
    for index, rows in sizes.items():
        tables[index] = jax.tree.map(lambda w, n=rows: jax.ShapeDtypeStruct((n, w.shape[1]), w.dtype), tables[index])
    return replace_tables(params, tables)


def _is_row_wise_jaxpr(jaxpr: Jaxpr) -> bool:
    return all(map(_is_row_wise_equation, jaxpr.eqns))


def _is_row_wise_equation(equation: JaxprEqn) -> bool:
    """Tell whether an equation is sure not to mix values along an axis of `SENTINEL_ROWS`."""
    name = equation.primitive.name
    shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
    if name in CALLS or not any(SENTINEL_ROWS in shape for shape in shapes):
        return all(map(_is_row_wise_jaxpr, jaxprs_in_params(equation.params)))
    broadcasts_a_scalar = name == "broadcast_in_dim" and not shapes[0]
    return name in ELEMENT_WISE or broadcasts_a_scalar
