"""The training state, which a user can read, set, clone, compare and average."""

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
    """Says that `vector[start:stop]` of `TrainState.to_vector()` is the flattened array `name`.

    `slot` is `"value"` for the `parameter` itself, or else the name of the optimizer's field for it, such as `"mu"`.
    For a counter, `parameter` is None.
    """

    name: str
    parameter: str | None
    slot: str
    start: int
    stop: int
    shape: tuple[int, ...]


class TrainState(NamedTuple):
    """Everything that a training step changes.

    Args:
        params: The model's float arrays, as a tree with the model's structure.
        optimizer: The optimizer's state.
        step: The number of steps taken, as an int32 scalar.

    Examples:
        >>> state = models.TrainState({"w": np.float32([1, 2])}, (), np.int32(7))  # usually from `Trainer.init`
        >>> [part.name for part in state.layout()], state.to_vector().tolist()
        (['params.w', 'step'], [1.0, 2.0, 7.0])
        >>> models.TrainState.average([state, state.with_vector([3, 4, 7])]).params["w"].tolist()
        [2.0, 3.0]
        >>> state.clone().equals(state)
        True
    """

    params: PyTree
    optimizer: PyTree
    step: jax.Array

    def layout(self) -> list[Slice]:
        """Describe which part of `to_vector()` holds which array.

        Returns:
            A slice for each array, in order, with its `name`, `parameter`, `slot`, `start`, `stop` and `shape`.
        """
        parameters = sorted(named_arrays(self.params), key=len, reverse=True)  # so that the longest match wins
        slices = []
        start = 0
        for name, array in named_arrays(self).items():
            parameter = next((p for p in parameters if name.endswith("." + p)), None)
            prefix = name.removesuffix(f".{parameter}") if parameter else name
            slot = "value" if prefix == "params" else prefix.rpartition(".")[2]
            slices.append(Slice(name, parameter, slot, start, start + array.size, array.shape))
            start += array.size
        return slices

    def to_vector(self) -> np.ndarray:
        """Flatten the whole state into one vector.

        Returns:
            A float64 array `(size,)`, which represents each float32 weight and int32 counter exactly.
        """
        return np.concatenate([np.ravel(np.asarray(array)) for array in named_arrays(self).values()], dtype=np.float64)

    def with_vector(self, vector: ArrayLike) -> TrainState:
        """Build a state from a vector, as the inverse of `to_vector`.

        Args:
            vector: The values, `(size,)`, in the order of `layout()`.

        Returns:
            A state with this one's structure, dtypes and devices, and the vector's values.

        Raises:
            ValueError: If the vector has the wrong shape, or doesn't represent a counter exactly.
        """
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
                is_too_coarse = given.dtype.kind == "f" and (np.spacing(np.abs(given)) > 1).any()
                if is_too_coarse or (new != given).any():
                    raise ValueError(
                        f"{name!r} is a counter, and {given} as {given.dtype} is not an exact {old.dtype}."
                    )
            return _placed(new, old)

        return TrainState(*map_named(read, self))

    def clone(self) -> TrainState:
        """Copy the state.

        Returns:
            A copy that stays valid after `Trainer.step` has consumed this state.
        """
        return TrainState(*jax.tree.map(jnp.copy, self))

    def equals(self, other: TrainState) -> bool:
        """Compare two states bit for bit.

        Args:
            other: The state to compare with.

        Returns:
            Whether all arrays have the same names, dtypes, shapes and bits.
        """
        return weights_sha256(self) == weights_sha256(other)

    @staticmethod
    def average(states: Sequence[TrainState]) -> TrainState:
        """Average the states of several replicas.

        Args:
            states: The states. Their float arrays are summed in float64, in this order.

        Returns:
            The mean state.

        Raises:
            ValueError: If there are no states, or if their names, shapes, dtypes or counters differ.
        """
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
