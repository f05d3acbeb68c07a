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


class Lane(NamedTuple):
    """One lane's rows of a batch, and the vectors `(lookups, dim)` that they look up in each declared table."""

    batch: DeviceBatch
    vectors: Tables


class LaneSums(NamedTuple):
    """The values that are summed over all lanes."""

    rows: jax.Array  # the number of valid rows
    loss: jax.Array
    gradients: PyTree  # of all parameters except the declared tables
    batch_stats: PyTree  # the statistics that each batch norm layer saw


@dataclass(frozen=True, eq=False)
class Step:
    """The model's side of a training step.

    In `gradients` and `forward`, `params` has None in place of the declared tables, whose rows come from
    `lookup_inputs`. `lane_indices` numbers the device's lanes among those of all devices.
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
        shared = self.partition.trained_without_tables(params), params, key
        with jax.default_matmul_precision(PRECISIONS[self.precision]):
            lane_sums, vector_gradients = _run_lanes(self._lane_gradients, shared, batch, lookup_inputs, lane_indices)

        by_lookup = []
        for lookup, inputs in zip(lookups, lookup_inputs, strict=True):
            assert inputs.pairs is not None
            trained_tables = [table for table in inputs.sources if table in vector_gradients]
            gradients = {table: sum_segments(vector_gradients[table], inputs.pairs) for table in trained_tables}
            if inputs.touched is not None:
                dense_rows = None if lookup.sparse else lookup.rows
                gradients = sum_pairs_by_row(gradients, inputs.touched, dense_rows)
            by_lookup.append(gradients)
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

        def lane_outputs(params: PyTree, lane: Lane, _: jax.Array) -> tuple[None, PyTree]:
            return None, function(self._model(params, lane.batch, lane.vectors), lane.batch)

        with jax.default_matmul_precision(PRECISIONS["float32"]):
            _, outputs = _run_lanes(lane_outputs, params, batch, lookup_inputs, lane_indices)
        return outputs

    def losses(self, model: Model, batch: DeviceBatch, key: jax.Array | None = None) -> jax.Array:
        """Compute each row's loss, `(n,)`, multiplied by its `_weight` if the batch has one."""
        losses = self.loss(model, batch, key)
        if losses.shape != batch["_valid"].shape:
            raise ValueError(f"the loss must return one value per row, shape (n,), not {losses.shape}.")
        return losses * batch["_weight"] if "_weight" in batch else losses

    def _lane_gradients(
        self, shared: tuple[PyTree, PyTree, jax.Array], lane: Lane, lane_index: jax.Array
    ) -> tuple[LaneSums, Tables]:
        """Differentiate one lane's summed loss by the trained parameters, and by the vectors that it looked up."""
        trained, params, key = shared
        is_valid = lane.batch["_valid"]

        def total_loss(trained: PyTree, vectors: Tables) -> tuple[jax.Array, PyTree]:
            model = self._model(eqx.combine(trained, params), lane.batch, vectors)
            averages = zip(nodes_of(model, is_averages), self.partition.frozen_averages, strict=True)
            statistics = [MaskedStatistics(node, is_valid, frozen) for node, frozen in averages]
            model = replace_nodes(model, is_averages, statistics)
            losses = self.losses(model, lane.batch, jax.random.fold_in(key, lane_index))
            return jnp.where(is_valid, losses, 0).sum(), [layer.sums() for layer in statistics]

        loss_and_gradients = jax.value_and_grad(total_loss, argnums=(0, 1), has_aux=True)
        (loss, batch_stats), (gradients, vector_gradients) = loss_and_gradients(trained, lane.vectors)
        sums = LaneSums(is_valid.sum(dtype=jnp.float32), loss, gradients, batch_stats)
        return sums, {table: vector_gradients[table] for table in self.partition.trained_tables}

    def _model(self, params: PyTree, batch: DeviceBatch, vectors: Tables) -> PyTree:
        """Rebuild the model, with each declared table replaced by the vectors that were gathered from it."""
        by_table = []
        for index, table in enumerate(declared_tables(params)):
            # A table's vectors are those of all its inputs, one input after another.
            ends = list(itertools.accumulate(batch[name].size for name in table.inputs))
            parts = zip(table.inputs, jnp.split(vectors[index], ends), strict=False)
            by_table.append({name: part.reshape(*batch[name].shape, part.shape[1]) for name, part in parts})
        return with_vectors(self.partition.model(params), batch, by_table)


def _run_lanes(
    function: Callable[[PyTree, Lane, jax.Array], tuple[PyTree, PyTree]],
    shared: PyTree,
    batch: DeviceBatch,
    lookup_inputs: Sequence[LookupInputs],
    lane_indices: jax.Array,
) -> tuple[PyTree, PyTree]:
    """Run `function` on each lane and its embedding vectors, as `map_lanes` does, with products in a fixed order."""

    def gather_vectors(lane_inputs: tuple[DeviceBatch, list[Array]]) -> Lane:
        lane_batch, lane_slots = lane_inputs
        vectors = {}
        for inputs, slots in zip(lookup_inputs, lane_slots, strict=True):
            for table, source in inputs.sources.items():
                vectors[table] = source.at[slots].get(mode="fill", fill_value=0)  # A slot past the end reads zeros.
        return Lane(lane_batch, vectors)

    all_slots = [inputs.slots for inputs in lookup_inputs]
    return with_fixed_matmuls(map_lanes, function, shared, (batch, all_slots), lane_indices, gather_vectors)
