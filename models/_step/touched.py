"""Run any optimizer on only the table rows that a batch touched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._nn.embedding import declared_tables, replace_tables
from .._nn.types import Array, PyTree


class Touched(NamedTuple):
    """`rows`: the distinct ids, ascending, filled up to a fixed length with ids past the table's end.
    `slots`: for each id of the batch, its place in `rows`, or a place past the end if it trains nothing.
    With `rows=None` the whole table is updated, and the slots are the ids.
    """

    rows: Array | None
    slots: Array


def find_touched(ids: np.ndarray, table_rows: int, sparse: bool) -> Touched:
    """On the host, where sorting is far quicker. `ids` is flat, with `table_rows` for "trains nothing"."""
    if not sparse:
        return Touched(None, ids.astype(np.int32))
    # One sort of (id, position) pairs takes a quarter of the time of `np.unique`'s argsort.
    pairs = np.sort(ids.astype(np.int64) << 32 | np.arange(len(ids)))
    ordered = (pairs >> 32).astype(np.int32)
    real = int(np.searchsorted(ordered, np.int32(table_rows)))
    first = np.ones(real, bool)
    first[1:] = ordered[1:real] != ordered[:real][:-1]
    distinct = ordered[:real][first]

    capacity = min(len(ids), table_rows)
    rows = np.arange(table_rows, table_rows + capacity, dtype=np.int32)
    rows[: len(distinct)] = distinct
    slots = np.full(len(ids), capacity, np.int32)
    slots[pairs[:real] & 0xFFFFFFFF] = np.cumsum(first, dtype=np.int32) - 1
    return Touched(rows, slots)


def merge_by_id(gradients: jax.Array, touched: Touched, table_rows: int) -> jax.Array:
    """Add up the gradients `(ids, dim)` of equal ids, in the order of the batch."""
    size = table_rows if touched.rows is None else len(touched.rows)
    return jnp.zeros((size, gradients.shape[1]), gradients.dtype).at[touched.slots].add(gradients, mode="drop")


def update_touched(
    optimizer: optax.GradientTransformation,
    gradients: PyTree,
    params: PyTree,
    state: PyTree,
    rows: Sequence[Array | None],
) -> tuple[PyTree, PyTree]:
    """One update of `params` and `state`, in which table `i` is cut down to `rows[i]`, unless that is None."""
    whole, structure = jax.tree.flatten((params, state))
    owners = row_owners(lambda params: (params, optimizer.init(params)), params)
    index = [None if table is None else rows[table] for table in owners]
    params, state = jax.tree.unflatten(structure, [_gather(x, i) for x, i in zip(whole, index, strict=True)])
    updates, state = optimizer.update(gradients, state, params)
    # Without the barrier XLA reads the old rows inside the scatters, and copies whole tables to allow it.
    parts = jax.lax.optimization_barrier(jax.tree.leaves((optax.apply_updates(params, updates), state)))
    return jax.tree.unflatten(structure, [_scatter(*x) for x in zip(whole, index, parts, strict=True)])


def row_owners(function: Callable[[PyTree], PyTree], params: PyTree) -> list[int | None]:
    """For each leaf of `function(params)`, such as an optimizer's state, the table whose rows it follows.

    Those are the leaves that grow when the table does, which holds for any optimizer.
    """
    tables = declared_tables(params)

    def shapes(grown: int | None) -> list[tuple[int, ...]]:
        resized = [
            jax.tree.map(lambda w, more=i == grown: jax.ShapeDtypeStruct((len(w) + more, w.shape[1]), w.dtype), table)
            for i, table in enumerate(tables)
        ]
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(function, replace_tables(params, resized)))]

    base = shapes(None)
    owners: list[int | None] = [None] * len(base)
    for table in range(len(tables)):
        for leaf, (before, after) in enumerate(zip(base, shapes(table), strict=True)):
            if before != after:
                owners[leaf] = table
    return owners


def _gather(whole: jax.Array, rows: Array | None) -> jax.Array:
    if rows is None:
        return whole
    return whole.at[rows].get(mode="fill", fill_value=0, unique_indices=True, indices_are_sorted=True)


def _scatter(whole: jax.Array, rows: Array | None, part: jax.Array) -> jax.Array:
    if rows is None:
        return part
    return whole.at[rows].set(part, mode="drop", unique_indices=True, indices_are_sorted=True)
