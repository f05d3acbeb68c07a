"""Pool each row's bag of vectors into one vector, regardless of their order."""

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
    """Pool each bag of vectors into one vector.

    Args:
        vectors: The bags, `(..., length, dim)`.
        combiner: `"sum"` gives the weighted sum. `"mean"` divides that by the sum of the weights, and `"sqrtn"` by the
            square root of the sum of their squares.
        weights: A weight for each vector, `(..., length)`. The default is 1.
        mask: Booleans `(..., length)`. Where it is false, the vector and its weight are ignored, whatever they hold.

    Returns:
        The pooled vectors, `(..., dim)`. An empty bag gives zeros.

    Raises:
        ValueError: If the combiner is unknown, or the shapes don't match.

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
    divisor = jnp.where(norm == 0, 1, norm)
    is_empty = norm == 0
    if combiner == "sqrtn":
        divisor = jnp.sqrt(divisor)
    return jnp.where(is_empty, 0, total / divisor)


class AttentionPool(eqx.Module):
    """Pool a history by each item's relevance to a candidate (Zhou et al., 2018, arXiv:1706.06978).

    An item's weight is the output of an MLP on `[item, candidate, item - candidate, item * candidate]`.

    Args:
        dim: The width of the vectors.
        hidden: The widths of the MLP's hidden layers.
        key: The random key for the initial weights.
        softmax: Whether to normalize a row's weights to sum to 1. The paper doesn't, so that their sum expresses the
            strength of the interest.

    Examples:
        >>> attention = models.AttentionPool(16, key=jax.random.key(0))
        >>> attention(np.ones((1, 3, 16)), np.ones((1, 16)), mask=[[True, True, False]]).shape
        (1, 16)
    """

    scorer: MLP
    softmax: bool = eqx.field(static=True)

    def __init__(self, dim: int, hidden: Sequence[int] = (36,), *, key: jax.Array, softmax: bool = False) -> None:
        self.scorer = MLP(4 * dim, hidden, key=key)
        self.softmax = softmax

    def __call__(self, history: ArrayLike, candidate: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Compute the weighted sum of each history.

        Args:
            history: The items' vectors, `(n, length, dim)`.
            candidate: The candidates' vectors, `(n, dim)`.
            mask: Booleans `(n, length)`, which are false for padding.

        Returns:
            The pooled vectors, `(n, dim)`. An empty history gives zeros.

        Raises:
            ValueError: If the shapes don't match.
        """
        history = jnp.asarray(history)
        candidate = jnp.asarray(candidate)
        if history.ndim != 3 or candidate.shape != history.shape[::2]:
            raise ValueError(
                f"attention takes a history (n, length, dim) and a candidate (n, dim), "
                f"not {history.shape} and {candidate.shape}."
            )
        mask = _per_vector("mask", mask, history, bool)
        items = jnp.where(mask, history, 0)
        candidates = jnp.broadcast_to(candidate[:, None], history.shape)
        pairs = jnp.concatenate([items, candidates, items - candidates, items * candidates], axis=2)
        weights = self.scorer(jax.lax.collapse(pairs, 0, 2)).reshape(mask.shape)
        if self.softmax:
            weights = jax.nn.softmax(jnp.where(mask, weights, jnp.finfo(weights.dtype).min), axis=1)
        return (items * weights).sum(axis=1)


def _per_vector(name: str, given: ArrayLike | None, vectors: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Check that `given`, by default ones, has one value for each vector, and return it as `(..., length, 1)`."""
    array = jnp.ones(vectors.shape[:-1], dtype) if given is None else jnp.asarray(given, dtype)
    if vectors.ndim < 2 or array.shape != vectors.shape[:-1]:
        raise ValueError(
            f"vectors (..., length, dim) need {name} (..., length), not {vectors.shape} and {array.shape}."
        )
    return array[..., None]
