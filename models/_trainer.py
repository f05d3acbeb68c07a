"""The training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ._devices import Devices
from ._embedding import Embedding, Gathered, check_ids, declared_tables, replace_tables, with_weight
from ._lanes import over_lanes
from ._names import first_matches, only
from ._runtime import advise_huge_pages, compiler_options
from ._state import TrainState
from ._touched import Touched, find_touched, merge_by_id, update_touched

Loss = Callable[[Any, Mapping[str, jax.Array], Any], jax.Array]

# With "auto", a smaller table is updated whole: that is about as quick, and is the textbook rule.
SPARSE_FROM_ROWS = 50_000


class StepInputs(NamedTuple):
    batch: dict[str, jax.Array]
    touched: list[Touched]
    valid_rows: jax.Array


class Trainer:
    """The jitted training step of an Equinox model, with the same bits on any number of devices.

    `loss(model, batch, key)` returns one loss per row, `(n,)`; the step minimizes their mean over the
    rows where `batch["_valid"]`, if present, is true. A batch is cut into `lanes`, a power of two that
    the number of `devices` (default: all local ones) divides. `embedding_updates` is `"dense"`,
    `"sparse"` (only touched rows and their optimizer state) or `"auto"` (sparse from 50,000 rows).
    Parameters whose names match a pattern in `frozen` keep their bits, and have no optimizer state.

        state = trainer.init(model)
        state, loss = trainer.step(state, trainer.prepare(batch))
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
        frozen: Sequence[str] = (),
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
        params, self._static = eqx.partition(model, _is_parameter)
        frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        self._trained = [match == len(frozen) for match in first_matches(params, frozen)]
        if not any(self._trained):
            raise ValueError("the model has no parameter that isn't frozen, so there is nothing to train.")
        self._lookups = [(t.inputs, len(t.weight), t.padding_id) for t in declared_tables(model)]
        self._sparse_from = {"auto": SPARSE_FROM_ROWS, "dense": float("inf"), "sparse": 0}[embedding_updates]
        self._loss, self._optimizer, self._lanes, self._seed = loss, optimizer, lanes, seed
        self._devices = Devices(devices)
        self._numbers = jax.device_put(np.arange(lanes, dtype=np.int32), self._devices.split)
        jit = functools.partial(jax.jit, compiler_options=compiler_options(devices[0].platform))
        self._gradient_program, self._update_program = (
            jit(self._gradients),
            jit(self._update, donate_argnums=0),
        )
        self._predict_program = jit(functools.partial(self._by_lane, lambda model, rows: model(rows)))
        self._loss_program = jit(functools.partial(self._by_lane, lambda model, rows: loss(model, rows, None)))

    def init(self, model: Any) -> TrainState:
        """The state before the first step, on the devices. It holds a copy of the model's weights."""
        params = jax.device_put(eqx.filter(model, _is_parameter), self._devices.whole)
        return self.place(jax.jit(self.start, out_shardings=self._devices.whole)(params))

    def start(self, model: Any) -> TrainState:
        """As `init`, as a pure function, whose shapes `equinox.filter_eval_shape` can give."""
        params = jax.tree.map(jnp.copy, eqx.filter(model, _is_parameter))
        return TrainState(params, self._optimizer.init(only(params, self._trained)), jnp.int32(0))

    def model(self, state: TrainState) -> Any:
        """The model with the weights of `state`. They are valid until that state takes a step."""
        return eqx.combine(state.params, self._static)

    def prepare(self, batch: Mapping[str, np.ndarray]) -> StepInputs:
        """The host's share of a step: check ids, find touched rows, copy to the devices.

        It doesn't need the state, so another thread can run it ahead of the step. Raises `IndexError`
        for an id outside its table.
        """
        batch = self._checked(batch)
        found = {lookup: self._find(batch, batch["_valid"], *lookup) for lookup in set(self._lookups)}
        touched = [found[lookup] for lookup in self._lookups]
        count = np.float32(max(batch["_valid"].sum(), 1))
        return StepInputs(
            jax.device_put(batch, self._devices.split), *jax.device_put((touched, count), self._devices.whole)
        )

    def step(self, state: TrainState, inputs: StepInputs) -> tuple[TrainState, jax.Array]:
        """The next state and the batch's mean loss. The old state's buffers are reused, so it is gone."""
        devices = self._devices
        shares = devices.each(
            self._gradient_program,
            devices.split,
            state.params,
            state.step,
            inputs.valid_rows,
            inputs.batch,
            self._numbers,
        )
        return devices.each(self._update_program, devices.whole, state, *devices.exchange(*shares), inputs.touched)

    def place(self, state: TrainState) -> TrainState:
        """A state that was loaded or built elsewhere, on the trainer's devices."""
        state = jax.device_put(state, self._devices.whole)
        advise_huge_pages(state)
        return state

    def predict(self, params: Any, batch: Mapping[str, np.ndarray]) -> jax.Array:
        """`model(batch)`, `(n, ...)`, with the weights `params`, computed lane by lane."""
        return self._run(self._predict_program, params, batch)

    def losses(self, params: Any, batch: Mapping[str, np.ndarray]) -> jax.Array:
        """`loss(model, batch, None)`, `(n,)`, in the same way."""
        return self._run(self._loss_program, params, batch)

    def _run(self, program: Any, params: Any, batch: Mapping[str, np.ndarray]) -> jax.Array:
        split = self._devices.split
        return self._devices.each(program, split, params, jax.device_put(self._checked(batch), split), self._numbers)

    def _checked(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        size = len(next(iter(batch.values())))
        for name, array in batch.items():
            if len(array) != size or array.dtype.kind in "OUSTmM":
                raise ValueError(
                    f"batch[{name!r}] is {array.dtype} {array.shape}, and a step needs numbers, with the same first "
                    f"axis in all entries ({size}). Pad it, or leave it out."
                )
            narrow = jax.dtypes.canonicalize_dtype(array.dtype)
            if array.dtype.kind in "iu" and narrow != array.dtype and (wrong := array.astype(narrow) != array).any():
                where = np.argwhere(wrong)[0].tolist()
                raise IndexError(f"batch[{name!r}] holds {array[*where]} at {where}, which JAX's {narrow} can't hold.")
        if size % self._lanes:
            raise ValueError(
                f"a batch of {size} rows can't be cut into {self._lanes} lanes. "
                f"Use a batch size that is a multiple of {self._lanes}, with last='pad'."
            )
        return {"_valid": np.ones(size, bool), **batch}

    def _find(
        self,
        batch: Mapping[str, np.ndarray],
        valid: np.ndarray,
        names: Sequence[str],
        rows: int,
        padding: int | None,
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

    def _by_lane(self, function: Callable[[Any, Any], Any], params: Any, batch: Any, numbers: jax.Array) -> jax.Array:
        def lane(params: Any, rows: Any, _: jax.Array) -> tuple[None, jax.Array]:
            return None, function(eqx.combine(params, self._static), rows)

        return over_lanes(lane, params, batch, numbers)[1]

    def _gradients(
        self, params: Any, step: jax.Array, count: jax.Array, batch: Any, numbers: jax.Array
    ) -> tuple[Any, Any]:
        """A device's share: `(loss, dense gradients)`, and the gradients of the vectors that its rows looked up."""
        tables = declared_tables(params)
        dense = replace_tables(params, [with_weight(table, None) for table in tables])
        key = jax.random.fold_in(jax.random.key(self._seed), step)
        return over_lanes(self._lane, (dense, tables, count, key), batch, numbers)

    def _update(
        self, state: TrainState, terms: Any, of_vectors: Any, touched: list[Touched]
    ) -> tuple[TrainState, jax.Array]:
        loss, gradients = jax.tree.map(lambda x: x[0], terms)
        merged = []
        for table, by_name, own in zip(declared_tables(state.params), of_vectors, touched, strict=True):
            flat = jnp.concatenate([jax.lax.collapse(by_name[name], 0, -1) for name in table.inputs])
            merged.append(with_weight(table, merge_by_id(flat, own, len(table.weight))))
        params, optimizer = update_touched(
            self._optimizer,
            only(replace_tables(gradients, merged), self._trained),
            only(state.params, self._trained),
            state.optimizer,
            [own.rows for own in touched],
        )
        return TrainState(eqx.combine(params, state.params), optimizer, state.step + 1), loss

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


def _is_parameter(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) or (
        isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    )
