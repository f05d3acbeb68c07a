"""The programs of a training step, as pure functions for one device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from .._nn.batch_norm import Observer, is_averages
from .._nn.embedding import Embedding, Gathered, declared_tables, replace_tables, with_weight, without_tables
from .._nn.names import nodes_of, replace_nodes
from .._nn.types import Loss, Model, PyTree
from .._state.parameters import Roles
from .._state.state import TrainState
from .lanes import over_lanes
from .lookups import Ids
from .touched import Touched, merge_by_id, update_touched

DeviceBatch = dict[str, jax.Array]
Vectors = list[dict[str, jax.Array]]

# Left alone, a GPU multiplies float32 matrices in TensorFloat-32, and a TPU in bfloat16.
PRECISIONS = {"float32": "highest", "bfloat16": "bfloat16"}


@dataclass(frozen=True, eq=False)
class Step:
    roles: Roles
    loss: Loss
    optimizer: optax.GradientTransformation
    seed: int
    embedding_l2: float
    precision: str

    def start(self, params: PyTree) -> TrainState:
        params = jax.tree.map(jnp.copy, params)
        return TrainState(params, self.optimizer.init(self.roles.trained(params)), jnp.int32(0))

    def gradients(
        self, params: PyTree, step: jax.Array, batch: DeviceBatch, ids: list[Ids], numbers: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """A device's share: terms that all lanes add up, and the gradients of the vectors that its rows looked up."""
        trained = self.roles.trained(params)
        key = jax.random.fold_in(jax.random.key(self.seed), step)
        learning = [table.weight is not None for table in declared_tables(trained)]

        def lane(
            shared: tuple[PyTree, PyTree, jax.Array], rows: tuple[DeviceBatch, Vectors], number: jax.Array
        ) -> tuple[PyTree, PyTree]:
            (dense, rest, key) = shared
            (batch, vectors) = rows

            def total(dense: PyTree, vectors: Vectors) -> tuple[jax.Array, PyTree]:
                model = self._model(eqx.combine(dense, rest), batch, vectors)
                averages = zip(nodes_of(model, is_averages), self.roles.frozen_averages, strict=True)
                observers = [Observer(node, batch["_valid"], frozen) for node, frozen in averages]
                losses = self.losses(
                    replace_nodes(model, is_averages, observers), batch, jax.random.fold_in(key, number)
                )
                return jnp.where(batch["_valid"], losses, 0).sum(), [observer.sums() for observer in observers]

            (loss, seen), (of_dense, of_vectors) = jax.value_and_grad(total, (0, 1), has_aux=True)(dense, vectors)
            kept = [own if learns else None for own, learns in zip(of_vectors, learning, strict=True)]
            return (batch["_valid"].sum(dtype=jnp.float32), loss, of_dense, seen), kept

        with jax.default_matmul_precision(PRECISIONS[self.precision]):
            shared = without_tables(trained), without_tables(params), key
            return over_lanes(lane, shared, (batch, ids), numbers, _reader(params))

    def update(
        self, state: TrainState, terms: PyTree, of_vectors: PyTree, touched: list[Touched]
    ) -> tuple[TrainState, jax.Array]:
        """The next state and the mean loss, from all devices' `gradients`."""
        count, loss, gradients, seen = jax.tree.map(lambda x: x[0], terms)
        trained = self.roles.trained(state.params)
        merged = []
        share = 1 / jnp.maximum(count, 1)
        for table, by_name, own in zip(declared_tables(trained), of_vectors, touched, strict=True):
            if by_name is not None:
                flat = jnp.concatenate([jax.lax.collapse(by_name[name], 0, -1) for name in table.inputs])
                table = with_weight(table, merge_by_id(flat, own, len(table.weight)))
            merged.append(table)
        gradients = jax.tree.map(lambda x: x * share.astype(x.dtype), replace_tables(gradients, merged))
        if self.embedding_l2:
            gradients = jax.tree.map(self._penalized, gradients, trained, is_leaf=lambda x: isinstance(x, Embedding))
        params, optimizer = update_touched(
            self.optimizer, gradients, trained, state.optimizer, [t.rows for t in touched]
        )
        params = eqx.combine(params, state.params)
        averages = zip(nodes_of(params, is_averages), seen, strict=True)
        moved = [node if sums is None else node.updated(sums, state.step) for node, sums in averages]
        return TrainState(replace_nodes(params, is_averages, moved), optimizer, state.step + 1), loss * share

    def forward(
        self,
        function: Callable[[PyTree, PyTree], PyTree],
        params: PyTree,
        batch: DeviceBatch,
        ids: list[Ids],
        numbers: jax.Array,
    ) -> PyTree:
        """`function(model, rows)` for each lane's rows, joined."""

        def lane(dense: PyTree, rows: tuple[DeviceBatch, Vectors], _: jax.Array) -> tuple[None, PyTree]:
            return None, function(self._model(dense, *rows), rows[0])

        with jax.default_matmul_precision(PRECISIONS["float32"]):
            return over_lanes(lane, without_tables(params), (batch, ids), numbers, _reader(params))[1]

    def losses(self, model: Model, batch: DeviceBatch, key: jax.Array | None = None) -> jax.Array:
        losses = self.loss(model, batch, key)
        if losses.shape != batch["_valid"].shape:
            raise ValueError(f"the loss must return one value per row, shape (n,), not {losses.shape}.")
        return losses * batch["_weight"] if "_weight" in batch else losses

    def _model(self, dense: PyTree, batch: DeviceBatch, vectors: Vectors) -> PyTree:
        stand_ins = [
            Gathered({name: batch[name] for name in read}, read, table.max_norm)
            for table, read in zip(declared_tables(dense), vectors, strict=True)
        ]
        return replace_tables(self.roles.model(dense), stand_ins)

    def _penalized(self, gradient: PyTree, table: PyTree) -> PyTree:
        if not isinstance(table, Embedding) or table.weight is None:
            return gradient
        real = jnp.arange(len(table.weight))[:, None] != (-1 if table.padding_id is None else table.padding_id)
        return with_weight(table, gradient.weight + jnp.where(real, self.embedding_l2 * table.weight, 0))


def _reader(params: PyTree) -> Callable[[tuple[DeviceBatch, list[Ids]]], tuple[DeviceBatch, Vectors]]:
    def read(rows: tuple[DeviceBatch, list[Ids]]) -> tuple[DeviceBatch, Vectors]:
        return rows[0], [
            {name: table.weight.at[index].get(mode="fill", fill_value=0) for name, index in ids.items()}
            for table, ids in zip(declared_tables(params), rows[1], strict=True)
        ]

    return read
