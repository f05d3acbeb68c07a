"""From several vectors a row to one, without regard to their order."""

from __future__ import annotations

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from .layers import MLP

COMBINERS = ("sum", "mean", "sqrtn")


def pool(
    vectors: ArrayLike, combiner: str = "mean", *, weights: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """Combine vectors `(..., length, dim)` to `(..., dim)`, by `weights` and a boolean `mask`, each `(..., length)`.

    `"sum"` is the weighted sum; `"mean"` divides it by the weights' sum, and `"sqrtn"` by the root of their
    squares' sum. Where `mask` is false, neither vector nor weight counts, whatever it is. An empty bag gives zeros.

    Examples:
        >>> models.pool([[1.0, 2.0], [3.0, 4.0], [9.0, 9.0]], "mean", mask=[True, True, False]).tolist()
        [2.0, 3.0]
    """
    if combiner not in COMBINERS:
        raise ValueError(f"combiner is 'sum', 'mean' or 'sqrtn', not {combiner!r}.")
    vectors = jnp.asarray(vectors)
    weights = _per_vector("weights", weights, vectors, vectors.dtype)
    mask = _per_vector("mask", mask, vectors, bool)
    weights = jnp.where(mask, weights, 0)
    total = (jnp.where(mask, vectors, 0) * weights).sum(axis=-2)
    if combiner == "sum":
        return total
    norm = (weights if combiner == "mean" else jnp.square(weights)).sum(axis=-2)
    safe = jnp.where(norm == 0, 1, norm)
    return jnp.where(norm == 0, 0, total / (safe if combiner == "mean" else jnp.sqrt(safe)))


class AttentionPool(eqx.Module):
    """Weighs a history by how each item bears on a candidate (Zhou et al., 2018, arXiv:1706.06978).

    An item's weight is an MLP of `[item, candidate, item - candidate, item * candidate]`. With `softmax` the
    weights of a row add up to 1; without, as in the paper, their sum tells how strong the interest is.
    """

    scorer: MLP
    softmax: bool = eqx.field(static=True)

    def __init__(self, dim: int, hidden: Sequence[int] = (36,), *, key: jax.Array, softmax: bool = False) -> None:
        self.scorer = MLP(4 * dim, hidden, key=key)
        self.softmax = softmax

    def __call__(self, history: ArrayLike, candidate: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """`(n, dim)`, from `(n, length, dim)`, `(n, dim)` and a boolean `(n, length)`. An empty history gives zeros."""
        history = jnp.asarray(history)
        candidate = jnp.asarray(candidate)
        if history.ndim != 3 or candidate.shape != history.shape[::2]:
            raise ValueError(
                f"attention takes a history (n, length, dim) and a candidate (n, dim), "
                f"not {history.shape} and {candidate.shape}."
            )
        mask = _per_vector("mask", mask, history, bool)
        items = jnp.where(mask, history, 0)
        against = jnp.broadcast_to(candidate[:, None], history.shape)
        pairs = jnp.concatenate([items, against, items - against, items * against], axis=2)
        weights = self.scorer(jax.lax.collapse(pairs, 0, 2)).reshape(mask.shape)
        if self.softmax:
            weights = jax.nn.softmax(jnp.where(mask, weights, jnp.finfo(weights.dtype).min), axis=1)
        return (items * weights).sum(axis=1)


def _per_vector(name: str, given: ArrayLike | None, vectors: jax.Array, dtype: DTypeLike) -> jax.Array:
    array = jnp.ones(vectors.shape[:-1], dtype) if given is None else jnp.asarray(given, dtype)
    if vectors.ndim < 2 or array.shape != vectors.shape[:-1]:
        raise ValueError(
            f"vectors (..., length, dim) need {name} (..., length), not {vectors.shape} and {array.shape}."
        )
    return array[..., None]
