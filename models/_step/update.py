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

from .._nn.batch_norm import is_averages
from .._nn.embedding import Embedding, declared_tables, replace_tables, with_weight
from .._nn.names import nodes_of, replace_nodes
from .._nn.types import PyTree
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
    partition: ParameterPartition
    optimizer: optax.GradientTransformation
    shapes: TrainState
    embedding_l2: float

    def apply(self, leaves: Leaves, totals: BatchGradients) -> tuple[Leaves, jax.Array]:
        """Run the optimizer on `leaves`, and return their new values and the mean loss."""
        shapes, structure = jax.tree.flatten(self.shapes)
        state = jax.tree.unflatten(
            structure, [leaves[i] if i in leaves else _without_rows(x) for i, x in enumerate(shapes)]
        )
        count, loss, gradients, batch_stats = jax.tree.map(lambda x: x[0], totals.lane_sums)
        trained = self.partition.trained(state.params)
        tables = [
            table if table.weight is None else with_weight(table, totals.tables.get(index, _without_rows(table.weight)))
            for index, table in enumerate(declared_tables(trained))
        ]
        inverse_count = 1 / jnp.maximum(count, 1)
        scale = inverse_count if totals.scale is None else totals.scale
        gradients = jax.tree.map(lambda x: x * scale.astype(x.dtype), replace_tables(gradients, tables))
        if self.embedding_l2:
            gradients = jax.tree.map(self._penalized, gradients, trained, is_leaf=lambda x: isinstance(x, Embedding))
        updates, opt_state = self.optimizer.update(gradients, state.optimizer, trained)
        params = eqx.combine(optax.apply_updates(trained, updates), state.params)
        averages = zip(nodes_of(params, is_averages), batch_stats, strict=True)
        averaged = [node if sums is None else node.updated(sums, state.step) for node, sums in averages]
        after = jax.tree.leaves(TrainState(replace_nodes(params, is_averages, averaged), opt_state, state.step + 1))
        return {index: after[index] for index in leaves}, loss * inverse_count

    def apply_to_rows(
        self, tables: Leaves, touched: SparseGradients, others: Leaves, totals: BatchGradients, chunk: int
    ) -> Leaves:
        """Run the optimizer on the touched rows of `tables`, and return the updated tables.

        It works on `chunk` rows at a time, for three reasons. The arithmetic is the same program however many rows a
        device has. The time depends on the rows that were really touched. And a CPU writes the rows back while they are
        still in its cache.
        """

        def updated(rows: Leaves, gradients: Tables, others: Leaves, totals: BatchGradients) -> Leaves:
            after, _ = self.apply(others | rows, totals._replace(tables=totals.tables | gradients))
            return {index: after[index] for index in rows}

        def one_chunk(number: jax.Array, tables: Leaves) -> Leaves:
            keys, gradients = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, number * chunk, chunk),
                (touched.segments.keys, touched.gradients),
            )
            # A key past the end reads the last row, and is never written back.
            rows = {index: x.at[keys].get(mode="clip") for index, x in tables.items()}
            rows = call_isolated(updated, (rows, gradients, others, totals), number >= 0)
            return {index: x.at[keys].set(rows[index], mode="drop", unique_indices=True) for index, x in tables.items()}

        chunks = (touched.segments.num_segments[0].astype(jnp.int32) + chunk - 1) // chunk
        return jax.lax.fori_loop(0, chunks, one_chunk, tables)

    def _penalized(self, gradient: PyTree, table: PyTree) -> PyTree:
        """Add the gradient of the L2 penalty to a table's gradient, except in its padding row."""
        if not isinstance(table, Embedding) or table.weight is None:
            return gradient
        is_real = jnp.arange(len(table.weight))[:, None] != (-1 if table.padding_id is None else table.padding_id)
        return with_weight(table, gradient.weight + jnp.where(is_real, self.embedding_l2 * table.weight, 0))


def squared_norm(touched: SparseGradients, chunk: int) -> jax.Array:
    """Sum the squared norms of the touched rows' gradients exactly, as `digit_sums` of shape `(1, PLACES)`."""
    if len(touched.segments.keys) > MAX_TERMS:
        raise ValueError(f"clip_norm allows a batch to touch {MAX_TERMS:,} rows of a table. Use a smaller batch.")

    def of_chunk(gradients: Tables) -> jax.Array:
        return digit_sums(jnp.square(jnp.concatenate(list(gradients.values()), axis=1, dtype=jnp.float32)).sum(axis=1))

    def one_chunk(number: jax.Array, sums: jax.Array) -> jax.Array:
        gradients = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, number * chunk, chunk), touched.gradients)
        return sums + call_isolated(of_chunk, (gradients,), number >= 0)

    chunks = (touched.segments.num_segments[0].astype(jnp.int32) + chunk - 1) // chunk
    return jax.lax.fori_loop(0, chunks, one_chunk, digit_sums(jnp.zeros(1, jnp.float32)))[None]


def clipping_scale(totals: BatchGradients, squared_norms: Sequence[jax.Array], norm: float) -> jax.Array:
    """Compute the `scale` that turns summed gradients into their mean, clipped to the global norm `norm`.

    `squared_norms` has the results of `squared_norm` for the sparse tables.
    """
    dense = jax.tree.leaves((totals.lane_sums.gradients, totals.tables))
    total = sum(jnp.square(x.astype(jnp.float32)).sum() for x in dense) + sum(to_float(x[0]) for x in squared_norms)
    return jnp.minimum(1 / jnp.maximum(totals.lane_sums.rows[0], 1), norm / jnp.sqrt(total))


def _without_rows(like: jax.Array) -> jax.Array:
    return jnp.zeros((0, *like.shape[1:]), like.dtype)
