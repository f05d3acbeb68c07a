"""Drive one training step: run its programs on each device, and the collectives between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from .._nn.types import Batch, PyTree
from .._optim.optimizers import Clipping
from .._state.state import TrainState
from .devices import Devices
from .lookup_strategies import AllGatherStrategy, AllToAllStrategy, LookupRequest, LookupStrategy, Tables
from .lookups import Lookup
from .row_wise import is_row_wise, tables_of_leaves
from .runtime import compiler_options
from .state_layout import StateLayout
from .step import LookupInputs, Step
from .update import BatchGradients, Leaves, SparseGradients, Update, clipping_scale, squared_norm


class Stepper:
    """Holds the jitted programs of a step, and runs them in order.

    `lookups` has an entry for each declared table. Tables with equal entries share one `LookupStrategy`. Tables are
    identified by their index in `declared_tables`, and a state's leaves by their index in the flattened state.
    """

    def __init__(
        self, step: Step, lookups: Sequence[Lookup], shapes: TrainState, l2: float, devices: Devices, lanes: int
    ) -> None:
        self._devices = devices
        self._lanes = lanes // devices.count
        self._lane_indices = devices.shard_globally(np.arange(lanes, dtype=np.int32))
        sparse = [table for table, lookup in enumerate(lookups) if lookup.sparse]
        table_of_leaf = tables_of_leaves(step.init, shapes.params) if lookups else []
        self._weight_leaves = [
            table_of_leaf.index(table) for table in range(len(lookups))
        ]  # the leaf of each table's weight
        # The leaves that have a row for each row of a sparse table: its weight and its optimizer state.
        self._table_leaves = {
            table: [leaf for leaf, index in enumerate(table_of_leaf) if index == table] for table in sparse
        }
        sharded = [table for table in sparse if lookups[table].sharded]
        self.layout = StateLayout(devices, {leaf: lookups[t].rows for t in sharded for leaf in self._table_leaves[t]})

        optimizer = step.optimizer
        clipping = optimizer.update if isinstance(optimizer.update, Clipping) else None
        unclipped = clipping.inner if clipping else optimizer
        self._is_row_wise = bool(sparse) and is_row_wise(unclipped, step.partition.trained(shapes.params), sparse)
        self._clip_norm = clipping.norm if clipping and self._is_row_wise else None
        update = Update(step.partition, unclipped if self._is_row_wise else optimizer, shapes, l2)

        self._tables = {lookup: [t for t, other in enumerate(lookups) if other == lookup] for lookup in lookups}
        self.strategies = list(map(self._choose_strategy, self._tables))
        jit = functools.partial(jax.jit, compiler_options=compiler_options(devices.local[0]))
        jit_chunked = functools.partial(
            jax.jit, static_argnames="chunk", compiler_options=compiler_options(devices.local[0], small_loops=True)
        )
        self._gradients = jit(functools.partial(step.gradients, list(self._tables)))
        self._forward = jit(step.forward, static_argnums=0)
        self._update_whole = jit(update.apply, donate_argnums=0)
        self._update_rows = jit_chunked(update.apply_to_rows, donate_argnums=0)
        self._squared_norm = jit_chunked(squared_norm)
        self._clipping_scale = jit(clipping_scale, static_argnames="norm")

    def step(self, state: TrainState, batch: Batch, requests: Sequence[LookupRequest]) -> tuple[TrainState, jax.Array]:
        """Look up the rows, compute the gradients, reduce them across devices, and run the optimizer."""
        devices = self._devices
        flat, structure = jax.tree.flatten(state)
        results = [
            strategy.fetch(request, self._tables_of(strategy, flat))
            for strategy, request in zip(self.strategies, requests, strict=True)
        ]
        lookup_inputs = [
            LookupInputs(result.sources, result.slots, request.pairs, request.touched)
            for result, request in zip(results, requests, strict=True)
        ]
        params = self._without_tables(state.params)
        lane_sums, sums = devices.run(
            self._gradients, devices.sharded, params, state.step, batch, lookup_inputs, self._lane_indices
        )

        dense: Tables = {}
        touched = {}
        chunks = {}
        for strategy, result, request, pair_gradients in zip(self.strategies, results, requests, sums, strict=True):
            if not pair_gradients:  # its tables are frozen
                continue
            gradients, segments = result.reduce_gradients(pair_gradients)
            if strategy.lookup.sparse:
                touched[strategy] = SparseGradients(gradients, segments)
                chunks[strategy] = strategy.chunk(len(request.rows) // len(devices.local))
            else:
                dense |= gradients

        leaves = dict(enumerate(flat))
        if self._is_row_wise:
            changed, loss = self._update_row_wise(
                leaves, self._reduce(lane_sums, dense, touched, chunks), touched, chunks
            )
        else:
            changed, loss = self._update_gathered_rows(
                leaves, BatchGradients(devices.exchange(lane_sums, ())[0], dense), touched
            )
        return jax.tree.unflatten(structure, (leaves | changed).values()), loss

    def forward(
        self, function: Callable[[PyTree, PyTree], PyTree], params: PyTree, batch: Batch, rows: Sequence[np.ndarray]
    ) -> PyTree:
        """Run `function(model, batch)` on all devices. `rows` has the looked-up row ids for each strategy."""
        leaves = jax.tree.leaves(params)
        lookup_inputs = [
            LookupInputs(*strategy.read(row_ids, self._tables_of(strategy, leaves)))
            for strategy, row_ids in zip(self.strategies, rows, strict=True)
        ]
        program = functools.partial(self._forward, function)
        return self._devices.run(
            program, self._devices.sharded, self._without_tables(params), batch, lookup_inputs, self._lane_indices
        )

    def _choose_strategy(self, lookup: Lookup) -> LookupStrategy:
        """Choose the lookup strategy for a table."""
        common = lookup, self._devices, self._lanes, self._is_row_wise
        if self._devices.count == 1:
            return LookupStrategy(*common)
        if not lookup.sparse or (lookup.sharded and self._is_row_wise):
            return AllToAllStrategy(*common)
        return AllGatherStrategy(*common, self.layout)

    def _tables_of(self, strategy: LookupStrategy, leaves: Sequence[jax.Array]) -> Tables:
        """Return the weights of the tables that a strategy reads."""
        return {table: leaves[self._weight_leaves[table]] for table in self._tables[strategy.lookup]}

    def _without_tables(self, params: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(params)
        for index in self._weight_leaves:
            leaves[index] = None
        return jax.tree.unflatten(structure, leaves)

    def _reduce(
        self,
        lane_sums: PyTree,
        dense: Tables,
        touched: dict[LookupStrategy, SparseGradients],
        chunks: dict[LookupStrategy, int],
    ) -> BatchGradients:
        """Add up the devices' sums. With clipping, also compute the scale from the global norm of the gradients."""
        devices = self._devices
        if self._clip_norm is None:
            return BatchGradients(devices.exchange(lane_sums, ())[0], dense)
        squared_norms = [
            devices.run(
                functools.partial(self._squared_norm, chunk=chunks[strategy]), self._sharding(strategy), gradients
            )
            for strategy, gradients in touched.items()
        ]
        owned = {
            index: squared_norms[index] for index, strategy in enumerate(touched) if strategy.gradients_are_sharded
        }
        lane_sums, added = devices.exchange((lane_sums, owned), ())[0]
        totals = BatchGradients(lane_sums, dense)
        squared_norms = [added.get(index, sums) for index, sums in enumerate(squared_norms)]
        program = functools.partial(self._clipping_scale, norm=self._clip_norm)
        return totals._replace(scale=devices.run(program, devices.replicated, totals, squared_norms))

    def _update_row_wise(
        self,
        leaves: Leaves,
        totals: BatchGradients,
        touched: dict[LookupStrategy, SparseGradients],
        chunks: dict[LookupStrategy, int],
    ) -> tuple[Leaves, jax.Array]:
        """Update each touched row on the devices that hold it, and then all other leaves."""
        devices = self._devices
        others = self._dense_leaves(leaves)
        changed: Leaves = {}
        for strategy, sparse in touched.items():
            tables = {leaf: leaves[leaf] for table in sparse.gradients for leaf in self._table_leaves[table]}
            program = functools.partial(self._update_rows, chunk=chunks[strategy])
            changed |= devices.run(program, self._sharding(strategy), tables, sparse, others, totals)
        others, loss = devices.run(self._update_whole, devices.replicated, others, totals)
        return changed | others, loss

    def _update_gathered_rows(
        self, leaves: Leaves, totals: BatchGradients, touched: dict[LookupStrategy, SparseGradients]
    ) -> tuple[Leaves, jax.Array]:
        """Run the optimizer on all touched rows on every device, as if the tables had only those rows."""
        rows = {
            leaf: (strategy.lookup, sparse.segments.keys)
            for strategy, sparse in touched.items()
            for table in sparse.gradients
            for leaf in self._table_leaves[table]
        }
        gathered = {leaf: self.layout.gather_rows(leaves[leaf], *location) for leaf, location in rows.items()}
        gradients = {table: x for sparse in touched.values() for table, x in sparse.gradients.items()}
        arguments = self._dense_leaves(leaves) | gathered, totals._replace(tables=totals.tables | gradients)
        changed, loss = self._devices.run(self._update_whole, self._devices.replicated, *arguments)
        for leaf, location in rows.items():
            changed[leaf] = self.layout.scatter_rows(leaves[leaf], *location, changed[leaf])
        return changed, loss

    def _dense_leaves(self, leaves: Leaves) -> Leaves:
        sparse = {leaf for table_leaves in self._table_leaves.values() for leaf in table_leaves}
        return {index: leaf for index, leaf in leaves.items() if index not in sparse}

    def _sharding(self, strategy: LookupStrategy) -> jax.sharding.Sharding:
        return self._devices.sharded if strategy.gradients_are_sharded else self._devices.replicated
