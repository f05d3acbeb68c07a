"""The training step, on all devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
import optax

from .._nn.batch_norm import has_batch_norm
from .._nn.embedding import declared_tables
from .._nn.types import Batch, Loss, Model, PyTree, Tree
from .._state.parameters import Roles
from .._state.state import TrainState
from .devices import Devices
from .lookups import Ids, Lookup, Lookups, Plan, checked_batch
from .runtime import advise_huge_pages, compiler_options
from .shards import Shards
from .step import PRECISIONS, Step
from .touched import row_owners

# With "auto", a smaller table is updated whole: that is about as quick, and is the textbook rule.
SPARSE_FROM_ROWS = 50_000


class StepInputs(NamedTuple):
    batch: Batch
    ids: list[Ids]
    plan: Plan | None  # with several processes it needs the others' ids, which only the stepping thread may ask for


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
        self._roles = Roles(model, frozen, shared or {})
        self._lanes = lanes // on.processes
        self._step = Step(self._roles, loss, optimizer, seed, embedding_l2, precision)
        params = self._roles.params(model)
        self._normalizes = has_batch_norm(params) and not all(self._roles.frozen_averages)
        self.shapes: TrainState = jax.eval_shape(self._step.start, params)
        """A state with shapes and dtypes in place of arrays, as `from_bytes` takes it."""

        if shard_tables is None:
            memory = (on.local[0].memory_stats() or {}).get("bytes_limit", np.inf)
            shard_tables = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes)) > memory / 2
        lookups = []
        for table in declared_tables(params):
            sparse = len(table.weight) >= sparse_from
            sharded = sparse and shard_tables and on.count > 1
            lookups.append(Lookup(table.inputs, len(table.weight), table.padding_id, sparse, sharded))
        self._lookups = Lookups(lookups, on)
        sizes = {index: lookup.rows for index, lookup in enumerate(lookups) if lookup.sharded}
        owners = row_owners(self._step.start, params) if sizes else [None] * len(jax.tree.leaves(self.shapes))
        self._shards = Shards(on, owners, sizes)

        self._numbers = on.put_rows(np.arange(lanes, dtype=np.int32))
        jit = functools.partial(jax.jit, compiler_options=compiler_options(on.local[0]))
        self._gradient_program = jit(self._step.gradients)
        self._update_program = jit(self._step.update, donate_argnums=0)
        self._forward_program = jit(self._step.forward, static_argnums=0)

    def init(self, model: Model) -> TrainState:
        """The state before the first step, on the devices. It holds a copy of the model's weights."""
        params = self._shards.place(self._roles.params(model))
        return self.place(self._devices.each(jax.jit(self._step.start), self._shards.shardings, params))

    def place(self, state: TrainState) -> TrainState:
        """A state that was loaded or built elsewhere, on the trainer's devices."""
        state = self._shards.place(state)
        advise_huge_pages(state)
        return state

    def collect(self, state: Tree) -> Tree:
        """A state, or its `params`, as one device would hold it: for saving, hashing and comparing.

        Sharded tables come to the host. All else is valid until that state takes a step.
        """
        return self._shards.collect(state)

    def model(self, state: TrainState) -> PyTree:
        """The model with the collected weights of `state`."""
        return self._roles.model(self.collect(state.params))

    def prepare(self, batch: Mapping[str, np.ndarray]) -> StepInputs:
        """The host's share of a step, for arrays `(n, ...)`: check ids, find touched rows, copy to the devices.

        It doesn't need the state, so another thread can run it ahead of the step. Raises `IndexError`
        for an id outside its table.
        """
        inputs, ids = self._placed(batch)
        if self._normalizes and len(next(iter(batch.values()))) < 2 * self._lanes:
            raise ValueError("batch norm needs two rows or more in each lane. Use a larger batch, or fewer lanes.")
        return inputs if self._devices.processes > 1 else inputs._replace(plan=self._lookups.plan(ids, inputs.ids))

    def step(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        """The next state and the batch's mean loss. The old state's buffers are reused, so it is gone."""
        on = self._devices
        planned = self._planner(inputs)
        small, ids = self._readable(state, inputs, planned)
        shares = on.each(self._gradient_program, on.split, small.params, small.step, inputs.batch, ids, self._numbers)
        plan = planned()  # the host works on this while the devices are at the gradients
        small, loss = on.each(self._update_program, on.whole, small, *on.exchange(*shares), plan.touched)
        return self._shards.give_back(state, small, plan.borrowed), loss

    def predict(
        self,
        params: PyTree,
        batch: Mapping[str, np.ndarray],
        function: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        """`function(model, batch)`, by default `model(batch)`, with the weights `params`: NumPy arrays `(n, ...)`."""
        on = self._devices
        (inputs, _) = self._placed(batch)
        params, ids = self._readable(params, inputs, self._planner(inputs) if self._lookups.sharded else None)
        program = functools.partial(self._forward_program, function or _call)
        return jax.tree.map(np.asarray, on.each(program, on.split, params, inputs.batch, ids, self._numbers))

    def losses(self, params: PyTree, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """`loss(model, batch, None)`, times any `_weight`, `(n,)`, in the same way."""
        return self.predict(params, batch, self._step.losses)

    def _placed(self, batch: Mapping[str, np.ndarray]) -> tuple[StepInputs, list[Ids]]:
        batch = checked_batch(batch, self._lanes)
        ids = self._lookups.ids(batch)
        return StepInputs(self._devices.put_split(batch), self._devices.put_split(ids), None), ids

    def _planner(self, inputs: StepInputs) -> Callable[[], Plan]:
        """Starts to fetch the other processes' ids, if it must. The function waits for them."""
        everyones = None if inputs.plan else self._devices.exchange((), inputs.ids)[1]
        return functools.cache(lambda: inputs.plan or self._lookups.plan(everyones or [], inputs.ids))

    def _readable(
        self, tree: PyTree, inputs: StepInputs, planned: Callable[[], Plan] | None
    ) -> tuple[PyTree, list[Ids]]:
        """The tree with the batch's rows of each table on every device, and the ids that index them."""
        if planned is None or not self._lookups.sharded:
            return tree, self._lookups.by_table(inputs.ids)
        return self._shards.borrow(tree, planned().borrowed), planned().ids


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
