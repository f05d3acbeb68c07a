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
from .shards import Shards
from .step import LookupInputs, Step
from .update import BatchGradients, Leaves, SparseGradients, Update, clipping_scale, squares


class Stepper:
    """Holds the jitted programs of a step, and runs them in order.

    `lookups` has an entry for each declared table. Tables with equal entries share one `LookupStrategy`. Tables are
    identified by their index in `declared_tables`, and a state's leaves by their index in the flattened state.
    """

    def __init__(
        self, step: Step, lookups: Sequence[Lookup], shapes: TrainState, l2: float, devices: Devices, lanes: int
    ) -> None:
        self._on = devices
        self._lanes = lanes // devices.count
        self._numbers = devices.put_rows(np.arange(lanes, dtype=np.int32))
        sparse = [table for table, lookup in enumerate(lookups) if lookup.sparse]
        owners = tables_of_leaves(step.start, shapes.params) if lookups else []
        self._weights = [owners.index(table) for table in range(len(lookups))]  # the leaf of each table's weight
        # The leaves that have a row for each row of a sparse table: its weight and its optimizer state.
        self._followers = {table: [leaf for leaf, owner in enumerate(owners) if owner == table] for table in sparse}
        sharded = [table for table in sparse if lookups[table].sharded]
        self.shards = Shards(devices, {leaf: lookups[t].rows for t in sharded for leaf in self._followers[t]})

        optimizer = step.optimizer
        clipping = optimizer.update if isinstance(optimizer.update, Clipping) else None
        unclipped = clipping.inner if clipping else optimizer
        self._by_chunks = bool(sparse) and is_row_wise(unclipped, step.roles.trained(shapes.params), sparse)
        self._clip_norm = clipping.norm if clipping and self._by_chunks else None
        update = Update(step.roles, unclipped if self._by_chunks else optimizer, shapes, l2)

        self._tables = {lookup: [t for t, other in enumerate(lookups) if other == lookup] for lookup in lookups}
        self.routes = list(map(self._route, self._tables))
        jit = functools.partial(jax.jit, compiler_options=compiler_options(devices.local[0]))
        jit_chunked = functools.partial(
            jax.jit, static_argnames="chunk", compiler_options=compiler_options(devices.local[0], small_loops=True)
        )
        self._gradients = jit(functools.partial(step.gradients, list(self._tables)))
        self._forward = jit(step.forward, static_argnums=0)
        self._update_whole = jit(update.whole, donate_argnums=0)
        self._update_rows = jit_chunked(update.rows, donate_argnums=0)
        self._squares = jit_chunked(squares)
        self._clipping_scale = jit(clipping_scale, static_argnames="norm")

    def step(self, state: TrainState, batch: Batch, asked: Sequence[LookupRequest]) -> tuple[TrainState, jax.Array]:
        """Look up the rows, compute the gradients, reduce them across devices, and run the optimizer."""
        devices = self._on
        flat, structure = jax.tree.flatten(state)
        results = [
            strategy.find(request, self._read_by(strategy, flat))
            for strategy, request in zip(self.routes, asked, strict=True)
        ]
        readings = [
            LookupInputs(result.sources, result.slots, request.pairs, request.touched)
            for result, request in zip(results, asked, strict=True)
        ]
        params = self._without_tables(state.params)
        terms, sums = devices.each(self._gradients, devices.split, params, state.step, batch, readings, self._numbers)

        dense: Tables = {}
        touched = {}
        chunks = {}
        for strategy, result, request, pair_gradients in zip(self.routes, results, asked, sums, strict=True):
            if not pair_gradients:  # its tables are frozen
                continue
            gradients, segments = result.settle(pair_gradients)
            if strategy.lookup.sparse:
                touched[strategy] = SparseGradients(gradients, segments)
                chunks[strategy] = strategy.chunk(len(request.rows) // len(devices.local))
            else:
                dense |= gradients

        leaves = dict(enumerate(flat))
        if self._by_chunks:
            changed, loss = self._by_row(leaves, self._totals(terms, dense, touched, chunks), touched, chunks)
        else:
            changed, loss = self._at_once(leaves, BatchGradients(devices.exchange(terms, ())[0], dense), touched)
        return jax.tree.unflatten(structure, (leaves | changed).values()), loss

    def forward(
        self, function: Callable[[PyTree, PyTree], PyTree], params: PyTree, batch: Batch, rows: Sequence[np.ndarray]
    ) -> PyTree:
        """Run `function(model, batch)` on all devices. `rows` has the looked-up row ids for each strategy."""
        leaves = jax.tree.leaves(params)
        lookup_inputs = [
            LookupInputs(*strategy.read(row_ids, self._read_by(strategy, leaves)))
            for strategy, row_ids in zip(self.routes, rows, strict=True)
        ]
        program = functools.partial(self._forward, function)
        return self._on.each(program, self._on.split, self._without_tables(params), batch, lookup_inputs, self._numbers)

    def _route(self, lookup: Lookup) -> LookupStrategy:
        """Choose the lookup strategy for a table."""
        common = lookup, self._on, self._lanes, self._by_chunks
        if self._on.count == 1:
            return LookupStrategy(*common)
        if not lookup.sparse or (lookup.sharded and self._by_chunks):
            return AllToAllStrategy(*common)
        return AllGatherStrategy(*common, self.shards)

    def _read_by(self, route: LookupStrategy, leaves: Sequence[jax.Array]) -> Tables:
        """Return the weights of the tables that a strategy reads."""
        return {table: leaves[self._weights[table]] for table in self._tables[route.lookup]}

    def _without_tables(self, params: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(params)
        for index in self._weights:
            leaves[index] = None
        return jax.tree.unflatten(structure, leaves)

    def _totals(
        self,
        terms: PyTree,
        dense: Tables,
        touched: dict[LookupStrategy, SparseGradients],
        chunks: dict[LookupStrategy, int],
    ) -> BatchGradients:
        """Add up the devices' sums. With clipping, also compute the scale from the global norm of the gradients."""
        on = self._on
        if self._clip_norm is None:
            return BatchGradients(on.exchange(terms, ())[0], dense)
        of_rows = [
            on.each(functools.partial(self._squares, chunk=chunks[strategy]), self._sharding(strategy), gradients)
            for strategy, gradients in touched.items()
        ]
        owned = {index: of_rows[index] for index, strategy in enumerate(touched) if strategy.is_owned}
        terms, added = on.exchange((terms, owned), ())[0]
        totals = BatchGradients(terms, dense)
        of_rows = [added.get(index, sums) for index, sums in enumerate(of_rows)]
        program = functools.partial(self._clipping_scale, norm=self._clip_norm)
        return totals._replace(scale=on.each(program, on.whole, totals, of_rows))

    def _by_row(
        self,
        leaves: Leaves,
        totals: BatchGradients,
        touched: dict[LookupStrategy, SparseGradients],
        chunks: dict[LookupStrategy, int],
    ) -> tuple[Leaves, jax.Array]:
        """Update each touched row on the devices that hold it, and then all other leaves."""
        devices = self._on
        others = self._apart_from_sparse_tables(leaves)
        changed: Leaves = {}
        for strategy, sparse in touched.items():
            tables = {leaf: leaves[leaf] for table in sparse.gradients for leaf in self._followers[table]}
            program = functools.partial(self._update_rows, chunk=chunks[strategy])
            changed |= devices.each(program, self._sharding(strategy), tables, sparse, others, totals)
        others, loss = devices.each(self._update_whole, devices.whole, others, totals)
        return changed | others, loss

    def _at_once(
        self, leaves: Leaves, totals: BatchGradients, touched: dict[LookupStrategy, SparseGradients]
    ) -> tuple[Leaves, jax.Array]:
        """Run the optimizer on all touched rows on every device, as if the tables had only those rows."""
        rows = {
            leaf: (strategy.lookup, sparse.runs.keys)
            for strategy, sparse in touched.items()
            for table in sparse.gradients
            for leaf in self._followers[table]
        }
        borrowed = {leaf: self.shards.borrow(leaves[leaf], *location) for leaf, location in rows.items()}
        gradients = {table: x for sparse in touched.values() for table, x in sparse.gradients.items()}
        arguments = self._apart_from_sparse_tables(leaves) | borrowed, totals._replace(tables=totals.tables | gradients)
        changed, loss = self._on.each(self._update_whole, self._on.whole, *arguments)
        for leaf, location in rows.items():
            changed[leaf] = self.shards.give_back(leaves[leaf], *location, changed[leaf])
        return changed, loss

    def _apart_from_sparse_tables(self, leaves: Leaves) -> Leaves:
        sparse = {leaf for followers in self._followers.values() for leaf in followers}
        return {index: leaf for index, leaf in leaves.items() if index not in sparse}

    def _sharding(self, route: LookupStrategy) -> jax.sharding.Sharding:
        return self._on.split if route.is_owned else self._on.whole
