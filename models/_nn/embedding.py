"""Embedding tables, and the stand-ins that replace them inside a training step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .names import nodes_of, replace_nodes
from .table_init import init_table
from .types import Model, PyTree


class Embedding(eqx.Module):
    """A table of float32 vectors, indexed by id.

    Args:
        rows: The number of vectors, from 1 to 2**31 - 1.
        dim: The width of a vector.
        key: The random key for the initial vectors. It is required unless `vectors` is given.
        vectors: The initial vectors, `(rows, dim)`.
        inputs: The names of the batch entries that the model looks up here, as `table(batch[name])`. Name several to
            share the table between features. If inputs are declared, the training step differentiates with respect to
            the looked-up vectors, and not the whole table.
        padding_id: An id that reads as zeros and is never updated.
        scale: The standard deviation of random initial vectors.
        max_norm: If given, a longer vector is scaled down to this norm when it is read. The table isn't changed.

    Raises:
        ValueError: If `rows`, `padding_id` or `max_norm` is out of range, if `vectors` has the wrong shape, or if
            neither `key` nor `vectors` is given.

    Examples:
        >>> table = models.Embedding(3, 2, vectors=[[9, 9], [1, 2], [3, 4]], padding_id=0)
        >>> table(np.array([2, 0])).tolist()
        [[3.0, 4.0], [0.0, 0.0]]
    """

    weight: jax.Array
    inputs: tuple[str, ...] = eqx.field(static=True)
    padding_id: int | None = eqx.field(static=True)
    max_norm: float | None = eqx.field(static=True)

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        key: jax.Array | None = None,
        vectors: ArrayLike | None = None,
        inputs: Sequence[str] = (),
        padding_id: int | None = None,
        scale: float = 0.01,
        max_norm: float | None = None,
    ) -> None:
        if not 0 < rows < 2**31:
            raise ValueError(f"an embedding table has 1 to 2,147,483,647 rows, not {rows:,}.")
        if padding_id is not None and not 0 <= padding_id < rows:
            raise ValueError(f"padding_id must be a row of the table, 0 to {rows - 1}, not {padding_id}.")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, not {max_norm}.")
        if vectors is not None:
            if np.shape(vectors) != (rows, dim):
                raise ValueError(f"the vectors have the shape {np.shape(vectors)}, and the table {(rows, dim)}.")
            self.weight = jnp.asarray(vectors, jnp.float32)
        elif key is None:
            raise ValueError("an Embedding needs a key to draw its vectors with, or the vectors.")
        else:
            self.weight = init_table(key, rows, dim, scale, may_be_lazy=bool(inputs))  # type: ignore[assignment]
        self.inputs = (inputs,) if isinstance(inputs, str) else tuple(dict.fromkeys(inputs))
        self.padding_id = padding_id
        self.max_norm = max_norm

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """Look up vectors.

        Args:
            ids: Integer ids of any shape `(...)`.

        Returns:
            The vectors, `(..., dim)`.

        Raises:
            IndexError: If an id is outside the table. Under `jit`, its vector is NaN instead.
            TypeError: If the ids aren't integers.
        """
        if not isinstance(ids, jax.core.Tracer):
            check_ids(np.asarray(ids), len(self.weight), "ids")
        ids = jnp.asarray(ids)
        vectors = jnp.asarray(self.weight).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        if self.padding_id is not None:
            vectors = jnp.where((ids == self.padding_id)[..., None], 0, vectors)
        return _clip_norm(vectors, self.max_norm)


class GatheredEmbedding(eqx.Module):
    """Replaces an `Embedding` inside the step, and returns vectors that were gathered beforehand."""

    ids: dict[str, jax.Array]
    vectors: dict[str, jax.Array]
    max_norm: float | None = eqx.field(static=True)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        for name, declared in self.ids.items():
            if ids is declared:
                return _clip_norm(self.vectors[name], self.max_norm)
        raise ValueError(
            f"an Embedding that declares inputs={list(self.ids)} was called with other ids. "
            "Pass it batch[name] unchanged, or leave `inputs` out to train the whole table."
        )


class HostTable(NamedTuple):
    """A declared table as a NumPy array, which can be a memory-mapped file."""

    weight: Any
    inputs: tuple[str, ...]
    padding_id: int | None

    def gather(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Look up the `vectors` for a `GatheredEmbedding`."""
        vectors = {name: self.weight.take(batch[name], axis=0) for name in self.inputs}
        for name, rows in vectors.items():
            rows[batch[name] == self.padding_id] = 0
        return vectors


def with_vectors(model: Model, batch: Mapping[str, Any], vectors: Sequence[dict[str, jax.Array]]) -> Model:
    """Replace each declared table of the model by a `GatheredEmbedding` that holds its looked-up vectors."""
    stand_ins = [
        GatheredEmbedding({name: batch[name] for name in by_input}, by_input, table.max_norm)
        for table, by_input in zip(declared_tables(model), vectors, strict=True)
    ]
    return replace_tables(model, stand_ins)


def _clip_norm(vectors: jax.Array, max_norm: float | None) -> jax.Array:
    """Scale the vectors that are longer than `max_norm` down to that norm."""
    if max_norm is None:
        return vectors
    squares = jnp.square(vectors).sum(axis=-1, keepdims=True)
    # Short vectors are kept out of the square root, whose gradient at zero would be NaN.
    is_too_long = squares > max_norm**2
    return vectors * jnp.where(is_too_long, max_norm * jax.lax.rsqrt(jnp.where(is_too_long, squares, 1)), 1)


def check_ids(ids: np.ndarray, rows: int, name: str) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {ids.dtype}.")
    if ids.size and (ids.min() < 0 or ids.max() >= rows):
        where = tuple(int(i) for i in np.argwhere((ids < 0) | (ids >= rows))[0])
        raise IndexError(
            f"{name} holds {ids[where]} at {list(where)}, and the table has rows 0 to {rows - 1}. "
            "Use a larger table, or map the ids into it."
        )


def declared_tables(model: Model) -> list[Embedding]:
    """List the model's "declared" tables, which are those with `inputs`, in pytree order."""
    return nodes_of(model, _is_declared)


def replace_tables(model: Model, replacements: Sequence[PyTree]) -> PyTree:
    """Replace the model's declared tables, in the order of `declared_tables`."""
    return replace_nodes(model, _is_declared, replacements)


def with_weight(table: Embedding, weight: jax.Array | None) -> Embedding:
    return eqx.tree_at(lambda table: table.weight, table, weight, is_leaf=lambda x: x is None)


def without_tables(model: Model) -> PyTree:
    """Replace the weight of each declared table by None."""
    return replace_tables(model, [with_weight(table, None) for table in declared_tables(model)])


def _is_declared(node: object) -> bool:
    return isinstance(node, Embedding) and bool(node.inputs)
