"""Training state that a user can hold: read, set, clone, compare and average."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._nn.names import map_named, named_arrays
from .._nn.types import PyTree
from .weights import check_alike, weights_sha256


class Slice(NamedTuple):
    """`vector[start:stop]` is the array `name`, flattened.

    `slot` is `"value"` for the `parameter` itself, or the optimizer's name for what it keeps of it, such as
    `"mu"`. Counters belong to no parameter.
    """

    name: str
    parameter: str | None
    slot: str
    start: int
    stop: int
    shape: tuple[int, ...]


class TrainState(NamedTuple):
    """What a step changes: the model's float arrays, the optimizer's state, and an int32 count of steps."""

    params: PyTree
    optimizer: PyTree
    step: jax.Array

    def layout(self) -> list[Slice]:
        """Which slice of `to_vector()` belongs to which parameter and slot."""
        parameters = sorted(named_arrays(self.params), key=len, reverse=True)
        slices = []
        stop = 0
        for name, array in named_arrays(self).items():
            parameter = next((p for p in parameters if name.endswith("." + p)), None)
            above = name.removesuffix(f".{parameter}") if parameter else name
            start = stop
            stop = stop + array.size
            slices.append(
                Slice(
                    name,
                    parameter,
                    "value" if above == "params" else above.rpartition(".")[2],
                    start,
                    stop,
                    array.shape,
                )
            )
        return slices

    def to_vector(self) -> np.ndarray:
        """Everything as float64 `(size,)`, which holds each float32 weight and int32 counter exactly."""
        return np.concatenate([np.ravel(np.asarray(array)) for array in named_arrays(self).values()], dtype=np.float64)

    def with_vector(self, vector: ArrayLike) -> TrainState:
        """A state like this one with those values. Raises `ValueError` for a wrong length or an inexact counter."""
        vector = np.asarray(vector)
        slices = {part.name: part for part in self.layout()}
        size = max(part.stop for part in slices.values())
        if vector.shape != (size,):
            raise ValueError(f"this state is a vector of shape ({size},), and got one of shape {vector.shape}.")

        def read(name: str, old: jax.Array) -> jax.Array:
            given = vector[slices[name].start : slices[name].stop].reshape(old.shape)
            with np.errstate(invalid="ignore"):
                new = given.astype(old.dtype)
            if not jnp.issubdtype(old.dtype, jnp.inexact):
                coarse = given.dtype.kind == "f" and (np.spacing(np.abs(given)) > 1).any()
                if coarse or (new != given).any():
                    raise ValueError(f"{name!r} is a counter, and {given} as {given.dtype} is no exact {old.dtype}.")
            return _placed(new, old)

        return TrainState(*map_named(read, self))

    def clone(self) -> TrainState:
        """A copy that survives this state's next step."""
        return TrainState(*jax.tree.map(jnp.copy, self))

    def equals(self, other: TrainState) -> bool:
        """Whether every array has the same name, shape and bits."""
        return weights_sha256(self) == weights_sha256(other)

    @staticmethod
    def average(states: Sequence[TrainState]) -> TrainState:
        """The mean of replicas, added in float64 in the order given. Their counters must be equal."""
        if not states:
            raise ValueError("there are no states to average.")
        replicas = [named_arrays(state) for state in states]
        for index, replica in enumerate(replicas):
            check_alike(replicas[0], replica, "in state 0", f"in state {index}")

        def mean(name: str, first: jax.Array) -> jax.Array:
            arrays = [np.asarray(replica[name]) for replica in replicas]
            if jnp.issubdtype(first.dtype, jnp.inexact):
                total = arrays[0].astype(np.float64)
                for array in arrays[1:]:
                    total += array
                return _placed((total / len(arrays)).astype(first.dtype), first)
            if any((array != arrays[0]).any() for array in arrays):
                raise ValueError(
                    f"the counter {name!r} differs between the states. Average replicas after equal steps."
                )
            return jnp.copy(first)

        return TrainState(*map_named(mean, states[0]))


def _placed(array: np.ndarray, like: jax.Array) -> jax.Array:
    return jax.device_put(array, getattr(like, "sharding", None), may_alias=False)
