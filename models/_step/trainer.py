"""The training step, on all devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
import optax

from .._nn.batch_norm import has_batch_norm
from .._nn.embedding import declared_tables
from .._nn.lazy_array import LazyArray, is_one_block, repeated, whole
from .._nn.names import named_arrays
from .._nn.types import Batch, Loss, Model, PyTree, Tree
from .._state.parameters import ParameterPartition
from .._state.state import TrainState
from .devices import Devices
from .lookup_strategies import LookupRequest
from .lookups import Lookup, checked_batch, rows_read
from .runtime import advise_huge_pages
from .step import PRECISIONS, Step
from .stepper import Stepper

# With "auto", a smaller table is updated whole: that is about as quick, and is the textbook rule.
SPARSE_FROM_ROWS = 50_000


class StepInputs(NamedTuple):
    batch: Batch
    asked: list[LookupRequest]


class Trainer:
    """The jitted training step of an Equinox model, with the same bits on any number of devices.

    `loss(model, batch, key)` returns one loss per row, `(n,)`. The step minimizes their mean, each times
    `batch["_weight"]`, over the rows where `batch["_valid"]` is true; both are optional. A batch is cut into `lanes`,
    a power of two that the number of `devices` (default: all) divides. Under `jax.distributed`, every process makes
    the same calls, with its own slice of each batch.

    Parameters whose names match a pattern in `frozen` keep their bits, and have no optimizer state. `shared` maps
    names to those of the parameters that stand in for them. The other options are the config's `[train]` keys.

    Examples:
        >>> model = models.LR(models.FieldSpec(rows=5, ids=1), key=jax.random.key(0))
        >>> trainer = models.Trainer(model, models.squared_loss, models.optimizer("sgd", 0.25))
        >>> batch = {"ids": np.full((8, 1), 3), "numbers": np.zeros((8, 0)), "label": np.full(8, 2.0)}
        >>> state, loss = trainer.step(trainer.init(model), trainer.prepare(batch))
        >>> float(loss), trainer.predict(state.params, batch)[0].item()
        (4.0, 2.0)
    """

    def __init__(
        self,
        model: Model,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        *,
        lanes: int = 8,
        seed: int = 0,
        embedding_updates: Literal["auto", "dense", "sparse"] = "auto",
        embedding_l2: float = 0.0,
        precision: Literal["float32", "bfloat16"] = "float32",
        shard_tables: bool | None = None,
        frozen: Sequence[str] = (),
        shared: Mapping[str, str] | None = None,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self._devices = on = Devices(devices or jax.devices())
        check_lanes(lanes, on.count)
        if precision not in PRECISIONS:
            raise ValueError(f"precision is 'float32' or 'bfloat16', not {precision!r}.")
        sparse_from = _sparse_from(embedding_updates, embedding_l2, shard_tables)
        self._roles = ParameterPartition(model, frozen, shared or {})
        self._lanes = lanes // on.processes
        self._step = Step(self._roles, loss, optimizer, seed, precision)
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._roles.params(model))
        self._normalizes = has_batch_norm(params) and not all(self._roles.frozen_averages)
        self.shapes: TrainState = jax.eval_shape(self._step.start, params)
        """A state with shapes and dtypes in place of arrays, as `from_bytes` takes it."""

        if shard_tables is None:
            memory = (on.local[0].memory_stats() or {}).get("bytes_limit", np.inf)
            shard_tables = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes)) > memory / 2
        lookups = []
        for table in declared_tables(params):
            rows = len(table.weight)
            sparse = rows >= sparse_from
            sharded = sparse and shard_tables and 1 < on.count <= rows
            lookups.append(Lookup(table.inputs, rows, table.padding_id, sparse, sharded))
        self._stepper = Stepper(self._step, lookups, self.shapes, embedding_l2, on, lanes)
        self._shards = self._stepper.shards

    def init(self, model: Model) -> TrainState:
        """The state before the first step, on the devices. It holds a copy of the model's weights."""
        params = self._shards.place(self._roles.params(model), copy=True)
        shardings = [self._shards.sharding(leaf) for leaf in range(len(jax.tree.leaves(self.shapes)))]
        return self.place(self._devices.each(jax.jit(self._step.start, donate_argnums=0), shardings, params))

    def place(self, state: TrainState) -> TrainState:
        """A state that was loaded or built elsewhere, on the trainer's devices."""
        state = self._shards.place(state)
        advise_huge_pages(state)
        return state

    def collect(self, state: Tree) -> Tree:
        """A state, or its `params`, as one device would hold it: for saving, hashing and comparing.

        Sharded tables come to the host. All else is valid until that state takes a step.
        """
        return jax.tree.map(lambda x: whole(x) if isinstance(x, LazyArray) else x, self._deferred(state))

    def model(self, state: TrainState) -> PyTree:
        """The model with the collected weights of `state`."""
        return self._roles.model(self.collect(state.params))

    def prepare(self, batch: Mapping[str, np.ndarray]) -> StepInputs:
        """What needs no weights, for arrays `(n, ...)`: check ids, find touched rows, copy to the devices.

        Other threads can run it ahead of the step. Raises `IndexError` for an id outside its table.
        """
        batch = checked_batch(batch, self._lanes)
        asked = [route.ask(rows_read(batch, route.lookup, self._lanes)) for route in self._stepper.routes]
        if self._normalizes and len(next(iter(batch.values()))) < 2 * self._lanes:
            raise ValueError("batch norm needs two rows or more in each lane. Use a larger batch, or fewer lanes.")
        return StepInputs(self._devices.put_split(batch), asked)

    def step(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        """The next state and the batch's mean loss. The old state's buffers are reused, so it is gone."""
        return self._stepper.step(state, *inputs)

    def predict(
        self,
        params: PyTree,
        batch: Mapping[str, np.ndarray],
        function: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        """`function(model, batch)`, by default `model(batch)`, with the weights `params`: NumPy arrays `(n, ...)`."""
        batch = checked_batch(batch, self._lanes)
        rows = [rows_read(batch, route.lookup, self._lanes) for route in self._stepper.routes]
        outputs = self._stepper.forward(function or _call, params, self._devices.put_split(batch), rows)
        return jax.tree.map(np.asarray, outputs)

    def losses(self, params: PyTree, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """`loss(model, batch, None)`, times any `_weight`, `(n,)`, in the same way."""
        return self.predict(params, batch, self._step.losses)

    def _deferred(self, state: Tree) -> Tree:
        """As `collect`, but a sharded table comes a block at a time, when all processes read that block."""
        return self._shards.deferred(state)

    def _unplaced(self, model: Model) -> TrainState:
        """As `init`, but `LazyArray` tables stay so. It is for optimizers whose state starts alike in all rows."""
        params = self._roles.params(model)
        first_rows = self._step.start(jax.tree.map(lambda x: x[:1] if isinstance(x, LazyArray) else x, params))
        optimizer = jax.tree.map(
            lambda first, full: first if first.shape == full.shape else repeated(np.asarray(first), len(full)),
            first_rows.optimizer,
            self.shapes.optimizer,
        )
        return TrainState(params, optimizer, first_rows.step)

    def _own_blocks(self, state: TrainState) -> Iterator[tuple[str, int, np.ndarray]]:
        """This process's share of the arrays that have several blocks: each block's array, number and rows."""
        shapes = named_arrays(self.shapes)
        for index, (name, leaf) in enumerate(named_arrays(state).items()):
            if not is_one_block(shapes[name]):
                for number, rows in self._shards.own_blocks(index, leaf):
                    yield name, number, rows


def check_lanes(lanes: int, devices: int) -> None:
    if lanes < 1 or lanes & (lanes - 1):
        raise ValueError(f"lanes must be a power of two, not {lanes}.")
    if lanes % devices:
        raise ValueError(
            f"{devices} devices can't share {lanes} lanes evenly. "
            "Use a power of two of devices, and at least as many lanes."
        )


def _sparse_from(updates: str, l2: float, shard_tables: bool | None) -> float:
    if updates not in ("auto", "dense", "sparse"):
        raise ValueError(f"embedding_updates is 'auto', 'dense' or 'sparse', not {updates!r}.")
    if l2 and updates == "sparse":
        raise ValueError("embedding_l2 changes every row at every step. Use dense updates, or weight_decay instead.")
    if shard_tables and (l2 or updates == "dense"):
        raise ValueError("shard_tables needs sparse embedding_updates, and so no embedding_l2.")
    return np.inf if l2 or updates == "dense" else SPARSE_FROM_ROWS if updates == "auto" else 0


def _call(model: Model, batch: Batch) -> PyTree:
    return model(batch)
