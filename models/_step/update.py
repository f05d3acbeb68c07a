"""The programs that run the optimizer, as pure functions for one device.

They take a subset of a `TrainState`'s leaves, keyed by leaf index. A program treats a sparse table that it isn't given
as having no rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from .._nn.batch_norm import update_averages
from .._nn.embedding import Embedding, declared_tables, replace_tables, with_weight
from .._nn.types import Array, PyTree, Tree
from .._state.parameters import ParameterPartition
from .._state.state import TrainState
from .exact_sum import MAX_TERMS, digit_sums, to_float
from .lanes import call_isolated
from .lookup_strategies import Tables
from .segments import Segments
from .step import LaneSums

Leaves = dict[int, jax.Array]


class BatchGradients(NamedTuple):
    """The gradients that all devices hold, summed over a batch's rows. The optimizer gets them times `scale`."""

    lane_sums: LaneSums
    tables: Tables
    scale: jax.Array | None = None  # by default 1 / rows


class SparseGradients(NamedTuple):
    """The gradients of the touched rows, for the tables that share a lookup. `segments.keys` has those rows."""

    gradients: Tables
    segments: Segments


@dataclass(frozen=True, eq=False)
class Update:
    """The optimizer's side of a training step. `shapes` is the whole state, with shapes in place of its arrays."""

    partition: ParameterPartition
    optimizer: optax.GradientTransformation
    shapes: TrainState
    embedding_l2: float

    def apply(self, leaves: Leaves, totals: BatchGradients) -> tuple[Leaves, jax.Array]:
        """Run the optimizer on `leaves`, and return their new values and the mean loss."""
        state = self._state_of(leaves)
        sums: LaneSums = jax.tree.map(lambda x: x[0], totals.lane_sums)
        trained = self.partition.trained(state.params)

        tables = declared_tables(trained)
        for index, table in enumerate(tables):
            if table.weight is not None:  # A frozen table has no weight here, and gets no gradient.
                tables[index] = with_weight(table, totals.tables.get(index, _without_rows(table.weight)))
        inverse_rows = 1 / jnp.maximum(sums.rows, 1)
        scale = inverse_rows if totals.scale is None else totals.scale
        gradients = jax.tree.map(lambda x: x * scale.astype(x.dtype), replace_tables(sums.gradients, tables))
        if self.embedding_l2:
            gradients = jax.tree.map(self._with_l2, gradients, trained, is_leaf=lambda x: isinstance(x, Embedding))

        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, trained)
        params = eqx.combine(optax.apply_updates(trained, updates), state.params)
        params = update_averages(params, sums.batch_stats, state.step)
        after = jax.tree.leaves(TrainState(params, optimizer_state, state.step + 1))
        return {index: after[index] for index in leaves}, sums.loss * inverse_rows

    def apply_to_rows(
        self, tables: Leaves, touched: SparseGradients, dense: Leaves, totals: BatchGradients, chunk: int
    ) -> Leaves:
        """Run the optimizer on the touched rows of `tables`, and return the updated tables.

        It works on `chunk` rows at a time, for three reasons. The arithmetic is the same program however many rows a
        device has. The time depends on the rows that were really touched. And a CPU writes the rows back while they are
        still in its cache.
        """

        def updated(rows: Leaves, gradients: Tables, dense: Leaves, totals: BatchGradients) -> Leaves:
            after, _ = self.apply(dense | rows, totals._replace(tables=totals.tables | gradients))
            return {index: after[index] for index in rows}

        def update_chunk(number: jax.Array, tables: Leaves) -> Leaves:
            keys, gradients = _chunk_of((touched.segments.keys, touched.gradients), number, chunk)
            # A key past the end reads the last row, and is never written back.
            rows = {index: x.at[keys].get(mode="clip") for index, x in tables.items()}
            rows = call_isolated(updated, (rows, gradients, dense, totals), always=number >= 0)
            return {index: x.at[keys].set(rows[index], mode="drop", unique_indices=True) for index, x in tables.items()}

        return jax.lax.fori_loop(0, _count_chunks(touched.segments, chunk), update_chunk, tables)

    def _state_of(self, leaves: Leaves) -> TrainState:
        """Build a state from some of its leaves. The others become arrays with no rows."""
        shapes, structure = jax.tree.flatten(self.shapes)
        filled = [leaves[index] if index in leaves else _without_rows(shape) for index, shape in enumerate(shapes)]
        return jax.tree.unflatten(structure, filled)

    def _with_l2(self, gradient: PyTree, table: PyTree) -> PyTree:
        """Add the gradient of the L2 penalty to a table's gradient, except in its padding row."""
        if not isinstance(table, Embedding) or table.weight is None:
            return gradient
        padding_id = -1 if table.padding_id is None else table.padding_id
        is_real = jnp.arange(len(table.weight))[:, None] != padding_id
        return with_weight(table, gradient.weight + jnp.where(is_real, self.embedding_l2 * table.weight, 0))


def squared_norm(touched: SparseGradients, chunk: int) -> jax.Array:
    """Sum the squared norms of the touched rows' gradients exactly, as `digit_sums` of shape `(1, PLACES)`."""
    if len(touched.segments.keys) > MAX_TERMS:
        raise ValueError(f"clip_norm allows a batch to touch {MAX_TERMS:,} rows of a table. Use a smaller batch.")

    def sum_of_squares(gradients: Tables) -> jax.Array:
        rows = jnp.concatenate(list(gradients.values()), axis=1, dtype=jnp.float32)
        return digit_sums(jnp.square(rows).sum(axis=1))

    def add_chunk(number: jax.Array, sums: jax.Array) -> jax.Array:
        gradients = _chunk_of(touched.gradients, number, chunk)
        return sums + call_isolated(sum_of_squares, (gradients,), always=number >= 0)

    chunks = _count_chunks(touched.segments, chunk)
    zero = digit_sums(jnp.zeros(1, jnp.float32))
    return jax.lax.fori_loop(0, chunks, add_chunk, zero)[None]


def clipping_scale(totals: BatchGradients, squared_norms: Sequence[jax.Array], norm: float) -> jax.Array:
    """Compute the `scale` that turns summed gradients into their mean, clipped to the global norm `norm`.

    `squared_norms` has the results of `squared_norm` for the sparse tables.
    """
    dense = jax.tree.leaves((totals.lane_sums.gradients, totals.tables))
    dense_squares = sum(jnp.square(x.astype(jnp.float32)).sum() for x in dense)
    squares = dense_squares + sum(to_float(x[0]) for x in squared_norms)
    inverse_rows = 1 / jnp.maximum(totals.lane_sums.rows[0], 1)
    return jnp.minimum(inverse_rows, norm / jnp.sqrt(squares))


def _count_chunks(touched: Segments, chunk: int) -> Array:
    return (touched.num_segments[0].astype(jnp.int32) + chunk - 1) // chunk


def _chunk_of(tree: Tree, number: jax.Array, chunk: int) -> Tree:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, number * chunk, chunk), tree)


def _without_rows(like: jax.Array) -> jax.Array:
    return jnp.zeros((0, *like.shape[1:]), like.dtype)
