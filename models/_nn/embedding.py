"""Embedding tables, and how a training step stands in for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .names import nodes_of, replace_nodes
from .table_init import init_table
from .types import Model, PyTree


class Embedding(eqx.Module):
    """A table of `rows` vectors of `dim` floats, drawn with standard deviation `scale`, or the given `vectors`.

    `inputs` declares the batch entries that the model looks up here, as `table(batch[name])`; several features
    share a table by all being named. The training step then differentiates with respect to the looked-up vectors,
    not the whole table. `padding_id`, if given, reads as zeros and is never updated. A vector longer than
    `max_norm` is scaled down to it when read, and stays as it is in the table.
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
            self.weight = init_table(key, rows, dim, scale, may_defer=bool(inputs))  # type: ignore[assignment]
        self.inputs = (inputs,) if isinstance(inputs, str) else tuple(dict.fromkeys(inputs))
        self.padding_id = padding_id
        self.max_norm = max_norm

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """Map integer ids `(...)` to vectors `(..., dim)`.

        An id outside the table raises `IndexError`; under `jit` it gives NaN.
        """
        if not isinstance(ids, jax.core.Tracer):
            check_ids(np.asarray(ids), len(self.weight), "ids")
        ids = jnp.asarray(ids)
        vectors = jnp.asarray(self.weight).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        if self.padding_id is not None:
            vectors = jnp.where((ids == self.padding_id)[..., None], 0, vectors)
        return _capped(vectors, self.max_norm)


class Gathered(eqx.Module):
    """Takes an `Embedding`'s place inside the step, and answers with vectors that were read before."""

    ids: dict[str, jax.Array]
    vectors: dict[str, jax.Array]
    max_norm: float | None = eqx.field(static=True)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        for name, declared in self.ids.items():
            if ids is declared:
                return _capped(self.vectors[name], self.max_norm)
        raise ValueError(
            f"an Embedding that declares inputs={list(self.ids)} was called with other ids. "
            "Pass it batch[name] unchanged, or leave `inputs` out to train the whole table."
        )


def gather_on_host(table: Embedding, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The `vectors` of a `Gathered`, read on the host. So the table may be a mapped file."""
    vectors = {name: np.take(table.weight, batch[name], axis=0) for name in table.inputs}
    for name, rows in vectors.items():
        rows[batch[name] == table.padding_id] = 0
    return vectors


def with_vectors(model: Model, batch: Mapping[str, Any], vectors: Sequence[dict[str, jax.Array]]) -> Model:
    """The model with a `Gathered` for each declared table."""
    stand_ins = [
        Gathered({name: batch[name] for name in read}, read, table.max_norm)
        for table, read in zip(declared_tables(model), vectors, strict=True)
    ]
    return replace_tables(model, stand_ins)


def _capped(vectors: jax.Array, max_norm: float | None) -> jax.Array:
    if max_norm is None:
        return vectors
    squares = jnp.square(vectors).sum(axis=-1, keepdims=True)
    # The root never sees a short vector, whose gradient through it would be NaN at zero.
    over = squares > max_norm**2
    return vectors * jnp.where(over, max_norm * jax.lax.rsqrt(jnp.where(over, squares, 1)), 1)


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
    """The model's tables that declare their inputs, in the order of the tree."""
    return nodes_of(model, _is_declared)


def replace_tables(model: Model, replacements: Sequence[PyTree]) -> PyTree:
    """Put `replacements` where `declared_tables(model)` stand."""
    return replace_nodes(model, _is_declared, replacements)


def with_weight(table: Embedding, weight: jax.Array | None) -> Embedding:
    return eqx.tree_at(lambda table: table.weight, table, weight, is_leaf=lambda x: x is None)


def without_tables(model: Model) -> PyTree:
    """The model with None for the weights of `declared_tables(model)`."""
    return replace_tables(model, [with_weight(table, None) for table in declared_tables(model)])


def _is_declared(node: object) -> bool:
    return isinstance(node, Embedding) and bool(node.inputs)
