"""Embedding tables, and how a training step stands in for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


class Embedding(eqx.Module):
    """A table of `rows` vectors of `dim` floats, drawn with standard deviation `scale`.

    `inputs` declares the batch entries that the model looks up here, as `table(batch[name])`. The
    training step then differentiates with respect to the looked-up vectors, not the whole table.
    `padding_id`, if given, reads as zeros and is never updated.
    """

    weight: jax.Array
    inputs: tuple[str, ...] = eqx.field(static=True)
    padding_id: int | None = eqx.field(static=True)

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        key: jax.Array,
        inputs: Sequence[str] = (),
        padding_id: int | None = None,
        scale: float = 0.01,
    ) -> None:
        if not 0 < rows < 2**31:
            raise ValueError(f"an embedding table has 1 to 2,147,483,647 rows, not {rows:,}.")
        self.weight = jax.random.normal(key, (rows, dim), jnp.float32) * scale
        self.inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        self.padding_id = padding_id

    def __call__(self, ids: Any) -> jax.Array:
        """Map integer ids `(...)` to vectors `(..., dim)`.

        An id outside the table raises `IndexError`; under `jit` it gives NaN.
        """
        if not isinstance(ids, jax.core.Tracer):
            check_ids(np.asarray(ids), len(self.weight), "ids")
        ids = jnp.asarray(ids)
        vectors = self.weight.at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        if self.padding_id is None:
            return vectors
        return jnp.where((ids == self.padding_id)[..., None], 0, vectors)


def pool(vectors: jax.Array, weights: jax.Array, combiner: str = "mean") -> jax.Array:
    """Combine vectors `(..., length, dim)` by `weights` `(..., length)`, which are 0 for padding, to `(..., dim)`.

    `"sum"` is the weighted sum; `"mean"` divides it by the weights' sum, and `"sqrtn"` by the root of their
    squares' sum. An empty bag gives zeros.
    """
    if combiner not in ("sum", "mean", "sqrtn"):
        raise ValueError(f"combiner is 'sum', 'mean' or 'sqrtn', not {combiner!r}.")
    weights = jnp.asarray(weights, vectors.dtype)[..., None]
    total = (vectors * weights).sum(axis=-2)
    if combiner == "sum":
        return total
    norm = (weights if combiner == "mean" else jnp.square(weights)).sum(axis=-2)
    safe = jnp.where(norm == 0, 1, norm)
    return jnp.where(norm == 0, 0, total / (safe if combiner == "mean" else jnp.sqrt(safe)))


class Gathered(eqx.Module):
    """Takes an `Embedding`'s place inside the step, and answers with vectors that were read before."""

    ids: dict[str, jax.Array]
    vectors: dict[str, jax.Array]

    def __call__(self, ids: Any) -> jax.Array:
        for name, declared in self.ids.items():
            if ids is declared:
                return self.vectors[name]
        raise ValueError(
            f"an Embedding that declares inputs={list(self.ids)} was called with other ids. "
            "Pass it batch[name] unchanged, or leave `inputs` out to train the whole table."
        )


def check_ids(ids: np.ndarray, rows: int, name: str) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {ids.dtype}.")
    if ids.size and (ids.min() < 0 or ids.max() >= rows):
        where = tuple(int(i) for i in np.argwhere((ids < 0) | (ids >= rows))[0])
        raise IndexError(
            f"{name} holds {ids[where]} at {list(where)}, and the table has rows 0 to {rows - 1}. "
            "Use a larger table, or map the ids into it."
        )


def declared_tables(model: Any) -> list[Embedding]:
    """The model's tables that declare their inputs, in the order of the tree."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Embedding))
    return [node for node in nodes if _is_declared(node)]


def replace_tables(model: Any, replacements: Sequence[Any]) -> Any:
    """Put `replacements` where `declared_tables(model)` stand."""
    remaining = iter(replacements)
    return jax.tree.map(
        lambda node: next(remaining) if _is_declared(node) else node,
        model,
        is_leaf=lambda node: isinstance(node, Embedding),
    )


def with_weight(table: Embedding, weight: Any) -> Embedding:
    return jax.tree.unflatten(jax.tree.structure(table), [weight])


def _is_declared(node: Any) -> bool:
    return isinstance(node, Embedding) and bool(node.inputs)
