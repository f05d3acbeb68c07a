"""Drive one training step: run its programs on each device, and the collectives between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
from .step import LaneSums, LookupInputs, Step
from .update import BatchGradients, Leaves, SparseGradients, Update, clipping_scale, squared_norm


class SparseUpdate(NamedTuple):
    """The gradients of the sparse tables that share a lookup, and how the optimizer is to run on them."""

    strategy: LookupStrategy
    touched: SparseGradients
    chunk_rows: int


class Stepper:
    """Holds the jitted programs of a step, and runs them in order.

    `lookups` has an entry for each declared table. Tables with equal entries share one `LookupStrategy`. Tables are
    identified by their index in `declared_tables`, and a state's leaves by their index in the flattened state.
    """

    def __init__(
        self, step: Step, lookups: Sequence[Lookup], shapes: TrainState, l2: float, devices: Devices, lanes: int
    ) -> None:
        self._devices = devices
        self._device_lanes = lanes // devices.count
        self._lane_indices = devices.shard_globally(np.arange(lanes, dtype=np.int32))

        table_of_leaf = tables_of_leaves(step.init, shapes.params) if lookups else []
        self._weight_leaves = [table_of_leaf.index(table) for table in range(len(lookups))]
        # The leaves that have a row for each row of a sparse table: its weight and its optimizer state.
        self._sparse_leaves: dict[int, list[int]] = {}
        sharded_sizes = {}
        for leaf, table in enumerate(table_of_leaf):
            if table is not None and lookups[table].sparse:
                self._sparse_leaves.setdefault(table, []).append(leaf)
                if lookups[table].sharded:
                    sharded_sizes[leaf] = lookups[table].rows
        self.layout = StateLayout(devices, sharded_sizes)

        # A row-wise optimizer sees a chunk of rows at a time, so the step has to do its clipping for it.
        optimizer = step.optimizer
        clipping = optimizer.update if isinstance(optimizer.update, Clipping) else None
        unclipped = clipping.inner if clipping else optimizer
        trained = step.partition.trained(shapes.params)
        self._is_row_wise = bool(self._sparse_leaves) and is_row_wise(unclipped, trained, self._sparse_leaves)
        self._clip_norm = clipping.norm if clipping and self._is_row_wise else None
        update = Update(step.partition, unclipped if self._is_row_wise else optimizer, shapes, l2)

        self._tables_by_lookup: dict[Lookup, list[int]] = {}
        for table, lookup in enumerate(lookups):
            self._tables_by_lookup.setdefault(lookup, []).append(table)
        self.strategies = [self._choose_strategy(lookup) for lookup in self._tables_by_lookup]

        jit = functools.partial(jax.jit, compiler_options=compiler_options(devices.local[0]))
        jit_chunked = functools.partial(
            jax.jit, static_argnames="chunk", compiler_options=compiler_options(devices.local[0], small_loops=True)
        )
        self._gradients = jit(functools.partial(step.gradients, list(self._tables_by_lookup)))
        self._forward = jit(step.forward, static_argnums=0)
        self._update_whole = jit(update.apply, donate_argnums=0)
        self._update_rows = jit_chunked(update.apply_to_rows, donate_argnums=0)
        self._squared_norm = jit_chunked(squared_norm)
        self._clipping_scale = jit(clipping_scale, static_argnames="norm")

    def step(self, state: TrainState, batch: Batch, requests: Sequence[LookupRequest]) -> tuple[TrainState, jax.Array]:
        """Look up the rows, compute the gradients, reduce them across devices, and run the optimizer."""
        devices = self._devices
        flat, structure = jax.tree.flatten(state)
        results = []
        lookup_inputs = []
        for strategy, request in zip(self.strategies, requests, strict=True):
            result = strategy.fetch(request, self._tables_of(strategy, flat))
            results.append(result)
            lookup_inputs.append(LookupInputs(result.sources, result.slots, request.pairs, request.touched))

        params = self._without_tables(state.params)
        lane_sums, by_lookup = devices.run(
            self._gradients, devices.sharded, params, state.step, batch, lookup_inputs, self._lane_indices
        )

        dense_tables: Tables = {}
        sparse_updates = []
        for strategy, request, result, gradients in zip(self.strategies, requests, results, by_lookup, strict=True):
            if not gradients:  # Its tables are frozen.
                continue
            gradients, segments = result.reduce_gradients(gradients)
            if strategy.lookup.sparse:
                chunk_rows = strategy.chunk_rows(len(request.rows) // len(devices.local))
                sparse_updates.append(SparseUpdate(strategy, SparseGradients(gradients, segments), chunk_rows))
            else:
                dense_tables |= gradients
        totals = self._all_reduce(lane_sums, dense_tables, sparse_updates)

        leaves = dict(enumerate(flat))
        update = self._update_row_wise if self._is_row_wise else self._update_gathered_rows
        changed, loss = update(leaves, totals, sparse_updates)
        return jax.tree.unflatten(structure, (leaves | changed).values()), loss

    def forward(
        self, function: Callable[[PyTree, PyTree], PyTree], params: PyTree, batch: Batch, rows: Sequence[np.ndarray]
    ) -> PyTree:
        """Run `function(model, batch)` on all devices. `rows` has the looked-up row ids for each strategy."""
        devices = self._devices
        leaves = jax.tree.leaves(params)
        lookup_inputs = [
            LookupInputs(*strategy.fetch_for_inference(row_ids, self._tables_of(strategy, leaves)))
            for strategy, row_ids in zip(self.strategies, rows, strict=True)
        ]
        program = functools.partial(self._forward, function)
        params = self._without_tables(params)
        return devices.run(program, devices.sharded, params, batch, lookup_inputs, self._lane_indices)

    def _choose_strategy(self, lookup: Lookup) -> LookupStrategy:
        arguments = lookup, self._devices, self._device_lanes, self._is_row_wise
        if self._devices.count == 1:
            return LookupStrategy(*arguments)
        if not lookup.sparse or (lookup.sharded and self._is_row_wise):
            return AllToAllStrategy(*arguments)
        return AllGatherStrategy(*arguments, self.layout)

    def _tables_of(self, strategy: LookupStrategy, leaves: Sequence[jax.Array]) -> Tables:
        """Return the weights of the tables that a strategy reads."""
        return {table: leaves[self._weight_leaves[table]] for table in self._tables_by_lookup[strategy.lookup]}

    def _without_tables(self, params: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(params)
        for index in self._weight_leaves:
            leaves[index] = None
        return jax.tree.unflatten(structure, leaves)

    def _all_reduce(self, lane_sums: LaneSums, dense_tables: Tables, updates: list[SparseUpdate]) -> BatchGradients:
        """Add up the devices' sums. With clipping, also compute the scale from the global norm of the gradients."""
        devices = self._devices
        if self._clip_norm is None:
            return BatchGradients(devices.all_reduce(lane_sums), dense_tables)

        norms = {}
        for index, (strategy, touched, chunk_rows) in enumerate(updates):
            norms[index] = devices.run(self._squared_norm, self._sharding_of(strategy), touched, chunk=chunk_rows)
        # Where each device has seen only its own rows, the norms travel with the other sums.
        partial_norms = {index: norm for index, norm in norms.items() if updates[index].strategy.gradients_are_sharded}
        lane_sums, summed_norms = devices.all_reduce((lane_sums, partial_norms))
        squared_norms = list((norms | summed_norms).values())

        totals = BatchGradients(lane_sums, dense_tables)
        scale = devices.run(self._clipping_scale, devices.replicated, totals, squared_norms, norm=self._clip_norm)
        return totals._replace(scale=scale)

    def _update_row_wise(
        self, leaves: Leaves, totals: BatchGradients, updates: list[SparseUpdate]
    ) -> tuple[Leaves, jax.Array]:
        """Update each touched row on the devices that hold it, and then all other leaves."""
        devices = self._devices
        dense = self._dense_leaves(leaves)
        changed: Leaves = {}
        for strategy, touched, chunk_rows in updates:
            tables = {leaf: leaves[leaf] for leaf in self._leaves_of(touched.gradients)}
            sharding = self._sharding_of(strategy)
            changed |= devices.run(self._update_rows, sharding, tables, touched, dense, totals, chunk=chunk_rows)
        dense, loss = devices.run(self._update_whole, devices.replicated, dense, totals)
        return changed | dense, loss

    def _update_gathered_rows(
        self, leaves: Leaves, totals: BatchGradients, updates: list[SparseUpdate]
    ) -> tuple[Leaves, jax.Array]:
        """Run the optimizer once on every device, as if the sparse tables had only their touched rows."""
        devices = self._devices
        gathered = self._dense_leaves(leaves)
        gradients = dict(totals.tables)
        for strategy, touched, _ in updates:
            gradients |= touched.gradients
            for leaf in self._leaves_of(touched.gradients):
                gathered[leaf] = self.layout.gather_rows(leaves[leaf], strategy.lookup, touched.segments.keys)

        changed, loss = devices.run(self._update_whole, devices.replicated, gathered, totals._replace(tables=gradients))

        for strategy, touched, _ in updates:
            rows = touched.segments.keys
            for leaf in self._leaves_of(touched.gradients):
                changed[leaf] = self.layout.scatter_rows(leaves[leaf], strategy.lookup, rows, changed[leaf])
        return changed, loss

    def _leaves_of(self, sparse_tables: Iterable[int]) -> list[int]:
        return [leaf for table in sparse_tables for leaf in self._sparse_leaves[table]]

    def _dense_leaves(self, leaves: Leaves) -> Leaves:
        sparse = set(self._leaves_of(self._sparse_leaves))
        return {index: leaf for index, leaf in leaves.items() if index not in sparse}

    def _sharding_of(self, strategy: LookupStrategy) -> jax.sharding.Sharding:
        return self._devices.sharded if strategy.gradients_are_sharded else self._devices.replicated
