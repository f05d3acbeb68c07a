"""Losses in the form that `Trainer` takes: `(model, batch, key)` to one value per row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax


def binary_loss(model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Cross-entropy `(n,)` of the model's logits against `batch["label"]`, which holds 0 and 1."""
    return optax.sigmoid_binary_cross_entropy(model(batch, key=key), batch["label"])


def squared_loss(model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """The squared difference `(n,)` between the model's output and `batch["label"]`."""
    return jnp.square(model(batch, key=key) - batch["label"])


def in_batch_loss(model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Softmax cross-entropy `(n,)` of picking each row's own item among those of all `n` rows, by `model.towers`.

    In a `Trainer` those rows are one lane's, so a row has `batch_size / lanes - 1` negatives on any number of
    devices. The batch may have, each `(n,)`: `label`, where a 0 makes the row only a negative for others; `_item`,
    an integer that is equal for equal items, which are then no negatives for each other; and `_item_share`, how
    often each item occurs, without which popular items are ranked too low.
    """
    users, items = model.towers(batch, key=key)
    logits, own = users @ items.T, jnp.eye(len(users), dtype=bool)
    if "_item_share" in batch:
        logits -= jnp.log(batch["_item_share"])
    rivals = batch["_item"][:, None] != batch["_item"] if "_item" in batch else ~own
    if "_valid" in batch:
        rivals &= batch["_valid"]
    losses = jax.nn.logsumexp(jnp.where(own | rivals, logits, -jnp.inf), axis=1) - jnp.where(own, logits, 0).sum(axis=1)
    return losses * batch["label"] if "label" in batch else losses
