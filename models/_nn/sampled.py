"""The sampled softmax, which estimates a softmax over all items from a sample of them."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from .layers import affine
from .types import Model


def sampled_softmax(
    users: jax.Array, positives: jax.Array, negatives: jax.Array, are_equal: jax.Array, expected: jax.Array
) -> jax.Array:
    """Compute the cross-entropy `(n,)` of each user's true item against the sampled negatives.

    `users` and the true items, `positives`, are `(n, dim)`, and `negatives` is `(m, dim)`. Each negative is weighted by
    1 / `expected`, `(m,)`, its expected count in such a sample. It is ignored where that count is 0, or where
    `are_equal`, `(n, m)`, says that it is the true item. The sum over the negatives thus estimates the sum over all
    items, and equals it if the sample holds each item once.
    """
    is_drawn = expected > 0
    logits = affine(users, negatives.T, -jnp.log(jnp.where(is_drawn, expected, 1)))
    logits = jnp.where(is_drawn & ~are_equal, logits, -jnp.inf)
    true_logits = (users * positives).sum(axis=1)
    max_logits = jax.lax.stop_gradient(jnp.maximum(logits.max(axis=1), true_logits))
    normalizer = jnp.exp(true_logits - max_logits) + jnp.exp(logits - max_logits[:, None]).sum(axis=1)
    return jnp.log(normalizer) + max_logits - true_logits


def sampled_rows_loss(count: int, model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the sampled softmax of a two-tower model, on a lane whose last `count` rows only supply the negatives.

    The batch needs `_item`, the items' ids, and `_expected`, the negatives' expected counts.
    """
    users, items = model.towers(batch, key=key)
    are_equal = batch["_item"][:-count, None] == batch["_item"][-count:]
    losses = sampled_softmax(users[:-count], items[:-count], items[-count:], are_equal, batch["_expected"][-count:])
    return with_negatives_rows(losses, count) * batch["label"]


def with_negatives_rows(losses: jax.Array, count: int) -> jax.Array:
    """Append a loss of 0 for each negative's row, and scale the others up, because the step's mean counts all rows."""
    return jnp.pad(losses * (1 + count / len(losses)), (0, count))
