"""Losses in the form that `Trainer` takes: `(model, batch, key)` to one value per row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import optax


def binary_loss(model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Cross-entropy `(n,)` of the model's logits against `batch["label"]`, which holds 0 and 1."""
    return optax.sigmoid_binary_cross_entropy(model(batch, key=key), batch["label"])
