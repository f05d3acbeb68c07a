"""`Trainer`, the public interface to the training step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
import optax

from .._nn.batch_norm import has_batch_norm
from .._nn.embedding import declared_tables
from .._nn.lazy_array import LazyArray, is_one_block, materialize, repeated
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

# With "auto", a table with fewer rows gets dense updates, which are about as fast and follow the textbook rule.
SPARSE_FROM_ROWS = 50_000


class StepInputs(NamedTuple):
    """What `Trainer.prepare` returns: the batch, and a request for each lookup strategy."""

    batch: Batch
    requests: list[LookupRequest]


class Trainer:
    """Train an Equinox model with a jitted step that gives the same bits on any number of devices.

    The step minimizes the mean loss over the rows where `batch["_valid"]` is true, with each row's loss multiplied by
    `batch["_weight"]`. Both entries are optional. Under `jax.distributed`, every process must make the same calls, each
    with its own slice of every batch.

    Args:
        model: The model to train.
        loss: A function `loss(model, batch, key)` that returns one loss per row, `(n,)`.
        optimizer: Any optax transformation, such as one from `models.optimizer`.
        lanes: The number of equal slices of a batch whose gradients are computed separately. It must be a power of two,
            and a multiple of the number of devices.
        seed: The seed of the random keys that `loss` gets.
        embedding_updates: `"dense"` updates every row of a table at each step, and `"sparse"` only the rows that the
            batch looks up. `"auto"` is sparse for tables of 50,000 rows or more, unless `embedding_l2` is set.
        embedding_l2: The strength of an L2 penalty on all embedding tables. It needs dense updates.
        precision: The precision of matrix products in training.
        shard_tables: Whether to split the rows of sparsely updated tables between the devices. By default they are
            split if the state would take more than half of a device's memory.
        frozen: Patterns of parameter names, as for `grouped`. Matching parameters never change, and have no optimizer
            state.
        shared: A mapping from a parameter's name to the name of the parameter that is used in its place.
        devices: The devices to train on. The default is all of them.

    Raises:
        ValueError: If an option is invalid or conflicts with another, if `frozen` or `shared` doesn't fit the model, or
            if every parameter is frozen.

    Examples:
        >>> model = models.LR(models.FieldSpec(rows=5, ids=1), key=jax.random.key(0))
        >>> trainer = models.Trainer(model, models.squared_loss, models.optimizer("sgd", 0.25))
        >>> batch = {"ids": np.full((8, 1), 3), "numbers": np.zeros((8, 0)), "label": np.full(8, 2.0)}
        >>> state, loss = trainer.step(trainer.init(model), trainer.prepare(batch))
        >>> float(loss), trainer.predict(state.params, batch)[0].item()
        (4.0, 2.0)
        >>> trainer.model(state).bias.item()
        1.0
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
        self._devices = Devices(devices or jax.devices())
        check_lanes(lanes, self._devices.count)
        if precision not in PRECISIONS:
            raise ValueError(f"precision is 'float32' or 'bfloat16', not {precision!r}.")
        sparse_from = _sparse_from(embedding_updates, embedding_l2, shard_tables)
        self._partition = ParameterPartition(model, frozen, shared or {})
        self._process_lanes = lanes // self._devices.processes
        self._step = Step(self._partition, loss, optimizer, seed, precision)
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._partition.params(model))
        self._uses_batch_statistics = has_batch_norm(params) and not all(self._partition.frozen_averages)
        self.shapes: TrainState = jax.eval_shape(self._step.init, params)
        """The state with shapes and dtypes in place of its arrays. Pass it to `from_bytes` to load a state."""

        if shard_tables is None:
            memory_stats = self._devices.local[0].memory_stats() or {}
            state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))
            shard_tables = state_bytes > memory_stats.get("bytes_limit", np.inf) / 2
        lookups = []
        for table in declared_tables(params):
            rows = len(table.weight)
            sparse = rows >= sparse_from
            sharded = sparse and shard_tables and 1 < self._devices.count <= rows
            lookups.append(Lookup(table.inputs, rows, table.padding_id, sparse, sharded))
        self._stepper = Stepper(self._step, lookups, self.shapes, embedding_l2, self._devices, lanes)
        self._layout = self._stepper.layout

    def init(self, model: Model) -> TrainState:
        """Create the state for the first step.

        Args:
            model: The model whose weights training starts from. They are copied.

        Returns:
            The state, on the trainer's devices.
        """
        params = self._layout.place(self._partition.params(model), copy=True)
        shardings = [self._layout.sharding(leaf) for leaf in range(len(jax.tree.leaves(self.shapes)))]
        init = jax.jit(self._step.init, donate_argnums=0)
        return self.place(self._devices.run(init, shardings, params))

    def place(self, state: TrainState) -> TrainState:
        """Put a state on the trainer's devices.

        Args:
            state: A state that was loaded or built elsewhere.

        Returns:
            The state in the layout that `step` takes.
        """
        state = self._layout.place(state)
        advise_huge_pages(state)
        return state

    def collect(self, state: Tree) -> Tree:
        """Gather a state as a single device would hold it, for saving, hashing or comparing.

        Args:
            state: A state on the trainer's devices, or its `params`.

        Returns:
            The same tree, with sharded tables copied to the host. The other arrays aren't copied, so they are valid
                only until `state` takes a step.
        """
        return jax.tree.map(lambda x: materialize(x) if isinstance(x, LazyArray) else x, self._deferred(state))

    def model(self, state: TrainState) -> PyTree:
        """Rebuild the model from a state.

        Args:
            state: A state on the trainer's devices.

        Returns:
            The model with the weights of `state`, gathered as by `collect`.
        """
        return self._partition.model(self.collect(state.params))

    def prepare(self, batch: Mapping[str, np.ndarray]) -> StepInputs:
        """Check a batch, group its embedding lookups, and copy it to the devices.

        This needs no weights, so other threads can run it ahead of the step.

        Args:
            batch: Numeric arrays `(n, ...)` by name. The number of this process's lanes must divide `n`.

        Returns:
            The inputs for `step`.

        Raises:
            IndexError: If an id is outside its table, or an integer doesn't fit the dtype that JAX would give it.
            TypeError: If ids aren't integers.
            ValueError: If an entry is missing, isn't numeric or has another length, if the lanes don't divide `n`, or
                if batch norm would get fewer than two rows in a lane.
        """
        batch = checked_batch(batch, self._process_lanes)
        requests = [
            strategy.request(rows_read(batch, strategy.lookup, self._process_lanes))
            for strategy in self._stepper.strategies
        ]
        if self._uses_batch_statistics and len(batch["_valid"]) < 2 * self._process_lanes:
            raise ValueError("batch norm needs two rows or more in each lane. Use a larger batch, or fewer lanes.")
        return StepInputs(self._devices.shard(batch), requests)

    def step(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        """Take one training step.

        Args:
            state: The current state. Its buffers are donated, so it can't be used afterwards.
            inputs: The result of `prepare`.

        Returns:
            The next state, and the batch's mean loss.

        Raises:
            ValueError: If the loss doesn't return one value per row.
        """
        return self._stepper.step(state, *inputs)

    def predict(
        self,
        params: PyTree,
        batch: Mapping[str, np.ndarray],
        function: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        """Run the model on a batch, without training it.

        Args:
            params: The weights, such as `state.params`.
            batch: Numeric arrays `(n, ...)` by name.
            function: A function `function(model, batch)` to run in place of `model(batch)`.

        Returns:
            The outputs, as NumPy arrays `(n, ...)`.

        Raises:
            IndexError: If an id is outside its table.
            TypeError: If ids aren't integers.
            ValueError: If the batch is malformed, as for `prepare`.
        """
        batch = checked_batch(batch, self._process_lanes)
        rows = [rows_read(batch, strategy.lookup, self._process_lanes) for strategy in self._stepper.strategies]
        outputs = self._stepper.forward(function or _call, params, self._devices.shard(batch), rows)
        return jax.tree.map(np.asarray, outputs)

    def losses(self, params: PyTree, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Compute each row's loss, without training.

        Args:
            params: The weights, such as `state.params`.
            batch: Numeric arrays `(n, ...)` by name.

        Returns:
            The values of `loss(model, batch, None)`, `(n,)`, multiplied by `batch["_weight"]` if there is one.

        Raises:
            IndexError: If an id is outside its table.
            TypeError: If ids aren't integers.
            ValueError: If the batch is malformed, as for `prepare`, or the loss doesn't return one value per row.
        """
        return self.predict(params, batch, self._step.losses)

    def _deferred(self, state: Tree) -> Tree:
        """Like `collect`, but return sharded tables as `LazyArray`s. All processes must read each block together."""
        return self._layout.collect_lazily(state)

    def _unplaced(self, model: Model) -> TrainState:
        """Like `init`, but leave `LazyArray` tables lazy. The optimizer's state must start equal in all rows."""
        params = self._partition.params(model)
        first_rows = self._step.init(jax.tree.map(lambda x: x[:1] if isinstance(x, LazyArray) else x, params))
        optimizer = jax.tree.map(
            lambda first, full: first if first.shape == full.shape else repeated(np.asarray(first), len(full)),
            first_rows.optimizer,
            self.shapes.optimizer,
        )
        return TrainState(params, optimizer, first_rows.step)

    def _own_blocks(self, state: TrainState) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield (array name, block number, rows) for this process's share of the arrays with several blocks."""
        shapes = named_arrays(self.shapes)
        for index, (name, leaf) in enumerate(named_arrays(state).items()):
            if not is_one_block(shapes[name]):
                for number, rows in self._layout.local_blocks(index, leaf):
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
    """Check the options, and return the number of rows from which a table gets sparse updates."""
    if updates not in ("auto", "dense", "sparse"):
        raise ValueError(f"embedding_updates is 'auto', 'dense' or 'sparse', not {updates!r}.")
    if l2 and updates == "sparse":
        raise ValueError("embedding_l2 changes every row at every step. Use dense updates, or weight_decay instead.")
    if shard_tables and (l2 or updates == "dense"):
        raise ValueError("shard_tables needs sparse embedding_updates, and so no embedding_l2.")
    if l2 or updates == "dense":
        return np.inf
    return SPARSE_FROM_ROWS if updates == "auto" else 0


def _call(model: Model, batch: Batch) -> PyTree:
    return model(batch)
