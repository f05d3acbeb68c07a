"""The training step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ._embedding import Embedding, Gathered, check_ids, declared_tables, replace_tables, with_weight
from ._lanes import AXIS, over_lanes
from ._runtime import advise_huge_pages, compiler_options
from ._touched import Touched, find_touched, merge_by_id, update_touched

Loss = Callable[[Any, Mapping[str, jax.Array], jax.Array], jax.Array]

# With "auto", a smaller table is updated whole: that is about as quick, and is the textbook rule.
SPARSE_FROM_ROWS = 50_000


class TrainState(NamedTuple):
    """What a step changes: the model's float arrays, the optimizer's state, and an int32 count of steps."""

    params: Any
    optimizer: Any
    step: jax.Array


class StepInputs(NamedTuple):
    batch: dict[str, jax.Array]
    touched: list[Touched]


class Trainer:
    """One jitted step for an Equinox model, with the same bits on any number of devices.

    `loss(model, batch, key)` returns one loss per row, `(n,)`; the step minimizes their mean over the
    rows where `batch["_valid"]`, if present, is true. A batch is cut into `lanes`, a power of two that
    the number of `devices` (default: all local ones) divides. `embedding_updates` is `"dense"`,
    `"sparse"` (only touched rows and their optimizer state) or `"auto"` (sparse from 50,000 rows).

    >>> state = trainer.init(model)                                  # doctest: +SKIP
    >>> state, loss = trainer.step(state, trainer.prepare(batch))    # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        *,
        lanes: int = 8,
        seed: int = 0,
        embedding_updates: str = "auto",
        devices: Sequence[Any] | None = None,
    ) -> None:
        devices = list(devices or jax.local_devices())
        if lanes < 1 or lanes & (lanes - 1):
            raise ValueError(f"lanes must be a power of two, not {lanes}.")
        if lanes % len(devices):
            raise ValueError(
                f"{len(devices)} devices can't share {lanes} lanes evenly. "
                "Use a power of two of devices, and at least as many lanes."
            )
        if embedding_updates not in ("auto", "dense", "sparse"):
            raise ValueError(f"embedding_updates is 'auto', 'dense' or 'sparse', not {embedding_updates!r}.")
        self._static = eqx.filter(model, eqx.is_inexact_array, inverse=True)
        self._lookups = [(t.inputs, len(t.weight), t.padding_id) for t in declared_tables(model)]
        self._sparse_from = {"auto": SPARSE_FROM_ROWS, "dense": float("inf"), "sparse": 0}[embedding_updates]
        self._loss, self._optimizer, self._lanes, self._seed = loss, optimizer, lanes, seed
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self._whole = NamedSharding(self._mesh, PartitionSpec())
        self._split = NamedSharding(self._mesh, PartitionSpec(AXIS))
        options = compiler_options(devices[0].platform)
        self._step = jax.jit(self._update, donate_argnums=0, out_shardings=self._whole, compiler_options=options)
        self._predict = jax.jit(self._forward, compiler_options=options)

    def init(self, model: Any) -> TrainState:
        """The state before the first step. It holds a copy of the model's weights."""
        params = jax.device_put(eqx.filter(model, eqx.is_inexact_array), self._whole)

        def start(params: Any) -> TrainState:
            return TrainState(jax.tree.map(jnp.copy, params), self._optimizer.init(params), jnp.int32(0))

        state = jax.jit(start, out_shardings=self._whole)(params)
        advise_huge_pages(state)
        return state

    def model(self, state: TrainState) -> Any:
        """The model with the weights of `state`. They are valid until that state takes a step."""
        return eqx.combine(state.params, self._static)

    def prepare(self, batch: Mapping[str, np.ndarray]) -> StepInputs:
        """The host's share of a step: check ids, find touched rows, copy to the devices.

        It doesn't need the state, so another thread can run it ahead of the step. Raises `IndexError`
        for an id outside its table.
        """
        batch = dict(batch)
        size = self._check_size(batch)
        valid = batch.setdefault("_valid", np.ones(size, bool))
        found = {lookup: self._find(batch, valid, *lookup) for lookup in set(self._lookups)}
        touched = [found[lookup] for lookup in self._lookups]
        return StepInputs(jax.device_put(batch, self._split), jax.device_put(touched, self._whole))

    def step(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        """The next state and the batch's mean loss. The old state's buffers are reused, so it is gone."""
        return self._step(state, inputs)

    def compile(self, state: TrainState, inputs: StepInputs) -> None:
        """Compile the step now, so that the first one takes no longer than the others."""
        self._step.lower(state, inputs).compile()

    def place(self, tree: Any) -> Any:
        """Host arrays, such as saved weights, on the trainer's devices."""
        return jax.device_put(tree, self._whole)

    def predict(self, params: Any, batch: Mapping[str, np.ndarray]) -> jax.Array:
        """`model(batch)`, `(n, ...)`, with the weights `params`, computed lane by lane."""
        self._check_size(batch)
        return self._predict(params, jax.device_put(dict(batch), self._split))

    def _check_size(self, batch: Mapping[str, np.ndarray]) -> int:
        size = len(next(iter(batch.values())))
        if size % self._lanes:
            raise ValueError(
                f"a batch of {size} rows can't be cut into {self._lanes} lanes. "
                f"Use a batch size that is a multiple of {self._lanes}, with last='pad'."
            )
        return size

    def _find(
        self, batch: Mapping[str, np.ndarray], valid: np.ndarray, names: Sequence[str], rows: int, padding: int | None
    ) -> Touched:
        flat = []
        for name in names:
            check_ids(batch[name], rows, f"batch[{name!r}]")
            ids = batch[name].astype(np.int32)
            ids[~valid] = rows
            if padding is not None:
                ids[ids == padding] = rows
            flat.append(ids.ravel())
        return find_touched(np.concatenate(flat), rows, rows >= self._sparse_from)

    def _forward(self, params: Any, batch: dict[str, jax.Array]) -> jax.Array:
        def lane(params: Any, rows: Any, _: jax.Array) -> tuple[None, jax.Array]:
            return None, eqx.combine(params, self._static)(rows)

        return over_lanes(lane, params, batch, self._lanes, self._mesh)[1]

    def _update(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        tables = declared_tables(state.params)
        dense = replace_tables(state.params, [with_weight(table, None) for table in tables])
        count = jnp.maximum(inputs.batch["_valid"].sum(), 1).astype(jnp.float32)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        (loss, gradients), of_vectors = over_lanes(
            self._lane, (dense, tables, count, key), inputs.batch, self._lanes, self._mesh
        )
        merged = []
        for table, by_name, touched in zip(tables, of_vectors, inputs.touched, strict=True):
            flat = jnp.concatenate([jax.lax.collapse(by_name[name], 0, -1) for name in table.inputs])
            merged.append(with_weight(table, merge_by_id(flat, touched, len(table.weight))))
        params, optimizer = update_touched(
            self._optimizer,
            replace_tables(gradients, merged),
            state.params,
            state.optimizer,
            [touched.rows for touched in inputs.touched],
        )
        return TrainState(params, optimizer, state.step + 1), loss

    def _lane(
        self, shared: tuple[Any, list[Embedding], jax.Array, jax.Array], batch: Any, number: jax.Array
    ) -> tuple[Any, Any]:
        dense, tables, count, key = shared

        def lane_loss(dense: Any, vectors: list[dict[str, jax.Array]]) -> jax.Array:
            stand_ins = [Gathered({name: batch[name] for name in read}, read) for read in vectors]
            model = replace_tables(eqx.combine(dense, self._static), stand_ins)
            losses = self._loss(model, batch, jax.random.fold_in(key, number))
            if losses.shape != batch["_valid"].shape:
                raise ValueError(f"the loss must return one value per row, shape (n,), not {losses.shape}.")
            return jnp.where(batch["_valid"], losses, 0).sum() / count

        vectors = [{name: table(batch[name]) for name in table.inputs} for table in tables]
        loss, (gradients, of_vectors) = jax.value_and_grad(lane_loss, argnums=(0, 1))(dense, vectors)
        return (loss, gradients), of_vectors
