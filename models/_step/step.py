"""The programs that run the model and compute its gradients, as pure functions for one device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from .._nn.batch_norm import MaskedStatistics, is_averages
from .._nn.embedding import declared_tables, with_vectors
from .._nn.names import nodes_of, replace_nodes
from .._nn.types import Array, Loss, Model, PyTree
from .._state.parameters import ParameterPartition
from .._state.state import TrainState
from .fixed_matmul import with_fixed_matmuls
from .lanes import map_lanes
from .lookup_strategies import Tables, sum_pairs_by_row
from .lookups import Lookup
from .segments import Segments, sum_segments

DeviceBatch = dict[str, jax.Array]

# By default, a GPU multiplies float32 matrices in TensorFloat-32, and a TPU in bfloat16.
PRECISIONS = {"float32": "highest", "bfloat16": "bfloat16"}


class LookupInputs(NamedTuple):
    """The fields of a `LookupResult` and a `LookupRequest` that a program needs."""

    sources: Tables
    slots: Array
    pairs: Segments | None = None
    touched: Segments | None = None


class LaneSums(NamedTuple):
    """The values that are summed over all lanes."""

    rows: jax.Array
    loss: jax.Array
    gradients: PyTree  # of all parameters except the declared tables
    batch_stats: PyTree  # the statistics that each batch norm layer saw


@dataclass(frozen=True, eq=False)
class Step:
    """The model's side of a training step.

    In `gradients` and `forward`, `params` has None in place of the declared tables, whose rows come from `lookup_inputs`,
    and `lane_indices` has the global indices of the device's lanes.
    """

    partition: ParameterPartition
    loss: Loss
    optimizer: optax.GradientTransformation
    seed: int
    precision: str

    def init(self, params: PyTree) -> TrainState:
        """Build the first state from a copy of `params`."""
        params = jax.tree.map(jnp.copy, params)
        return TrainState(params, self.optimizer.init(self.partition.trained(params)), jnp.int32(0))

    def gradients(
        self,
        lookups: Sequence[Lookup],
        params: PyTree,
        step: jax.Array,
        batch: DeviceBatch,
        lookup_inputs: Sequence[LookupInputs],
        lane_indices: jax.Array,
    ) -> tuple[LaneSums, list[Tables]]:
        """Compute one device's share of the gradients.

        Returns the sums over its lanes, and the tables' gradients for each lookup. Those have one row for each pair of
        a lane and a table row or, if the touched rows are already known, are summed by table row.
        """
        key = jax.random.fold_in(jax.random.key(self.seed), step)

        def lane(
            shared: tuple[PyTree, PyTree, jax.Array], rows: tuple[DeviceBatch, Tables], lane_index: jax.Array
        ) -> tuple[LaneSums, Tables]:
            (dense, rest, key) = shared
            (batch, vectors) = rows

            def total(dense: PyTree, vectors: Tables) -> tuple[jax.Array, PyTree]:
                model = self._model(eqx.combine(dense, rest), batch, vectors)
                averages = zip(nodes_of(model, is_averages), self.partition.frozen_averages, strict=True)
                observers = [MaskedStatistics(node, batch["_valid"], frozen) for node, frozen in averages]
                losses = self.losses(
                    replace_nodes(model, is_averages, observers), batch, jax.random.fold_in(key, lane_index)
                )
                return jnp.where(batch["_valid"], losses, 0).sum(), [observer.sums() for observer in observers]

            (loss, batch_stats), (of_dense, of_vectors) = jax.value_and_grad(total, (0, 1), has_aux=True)(
                dense, vectors
            )
            trained = {table: of_vectors[table] for table in self.partition.trained_tables}
            return LaneSums(batch["_valid"].sum(dtype=jnp.float32), loss, of_dense, batch_stats), trained

        with jax.default_matmul_precision(PRECISIONS[self.precision]):
            shared = self.partition.trained_without_tables(params), params, key
            slots = [inputs.slots for inputs in lookup_inputs]
            read = _reader(lookup_inputs)
            lane_sums, of_lookups = with_fixed_matmuls(map_lanes, lane, shared, (batch, slots), lane_indices, read)

        by_lookup = []
        for lookup, (sources, _, pairs, touched) in zip(lookups, lookup_inputs, strict=True):
            assert pairs is not None
            sums = {table: sum_segments(of_lookups[table], pairs) for table in sources if table in of_lookups}
            by_lookup.append(
                sum_pairs_by_row(sums, touched, None if lookup.sparse else lookup.rows) if touched else sums
            )
        return lane_sums, by_lookup

    def forward(
        self,
        function: Callable[[PyTree, PyTree], PyTree],
        params: PyTree,
        batch: DeviceBatch,
        lookup_inputs: Sequence[LookupInputs],
        lane_indices: jax.Array,
    ) -> PyTree:
        """Run `function(model, rows)` on each lane's rows, and concatenate the results."""

        def lane(dense: PyTree, rows: tuple[DeviceBatch, Tables], _: jax.Array) -> tuple[None, PyTree]:
            return None, function(self._model(dense, *rows), rows[0])

        with jax.default_matmul_precision(PRECISIONS["float32"]):
            slots = [inputs.slots for inputs in lookup_inputs]
            return with_fixed_matmuls(map_lanes, lane, params, (batch, slots), lane_indices, _reader(lookup_inputs))[1]

    def losses(self, model: Model, batch: DeviceBatch, key: jax.Array | None = None) -> jax.Array:
        """Compute each row's loss, `(n,)`, multiplied by its `_weight` if the batch has one."""
        losses = self.loss(model, batch, key)
        if losses.shape != batch["_valid"].shape:
            raise ValueError(f"the loss must return one value per row, shape (n,), not {losses.shape}.")
        return losses * batch["_weight"] if "_weight" in batch else losses

    def _model(self, dense: PyTree, batch: DeviceBatch, vectors: Tables) -> PyTree:
        """Rebuild the model, with each declared table replaced by the vectors that were gathered from it."""
        by_name = []
        for index, table in enumerate(declared_tables(dense)):
            ends = list(itertools.accumulate(batch[name].size for name in table.inputs))
            parts = zip(table.inputs, jnp.split(vectors[index], ends), strict=False)
            by_name.append({name: part.reshape(*batch[name].shape, part.shape[1]) for name, part in parts})
        return with_vectors(self.partition.model(dense), batch, by_name)


def _reader(
    lookup_inputs: Sequence[LookupInputs],
) -> Callable[[tuple[DeviceBatch, list[Array]]], tuple[DeviceBatch, Tables]]:
    """Make the function that gathers one lane's embedding vectors. A slot past the end reads zeros."""

    def read(rows: tuple[DeviceBatch, list[Array]]) -> tuple[DeviceBatch, Tables]:
        return rows[0], {
            table: source.at[slots].get(mode="fill", fill_value=0)
            for inputs, slots in zip(lookup_inputs, rows[1], strict=True)
            for table, source in inputs.sources.items()
        }

    return read
