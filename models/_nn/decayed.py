"""Sums over a history, in which an item's weight decays with its age."""

from __future__ import annotations

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .attention import standardized
from .layers import apply_dropout, matmul

INITIAL_GAIN = 0.5
OUTPUT_SCALE = 0.3


class DecayedSums(eqx.Module):
    """Sums the earlier items' vectors once for each decay, and mixes those sums with a gain for each dimension.

    The dot product of the result with an item's vector is a linear item-to-item model of low rank. It learns from far
    fewer events than attention does. Each sum is divided by the root of its total weight.
    """

    gains: jax.Array
    decays: tuple[float, ...] = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(self, dim: int, decays: Sequence[float], dropout: float) -> None:
        self.gains = jnp.full((len(decays), dim), INITIAL_GAIN, jnp.float32)
        self.decays = tuple(decays)
        self.dropout = dropout

    def __call__(self, vectors: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        """Compute each position's result, `(n, length, dim)`, from the earlier vectors with its id in `sequences`."""
        is_same_sequence = sequences[:, :, None] == sequences[:, None]
        weights = [jnp.where(is_same_sequence, table, 0) for table in self._tables(vectors.shape[1])]
        return self._mixed(weights, vectors, key)

    def at(self, vectors: jax.Array, is_chosen: jax.Array, key: jax.Array | None) -> jax.Array:
        """Compute the result `(n, dim)` of only the position that `is_chosen`, `(n, length)`, marks in each row."""
        weights = [(is_chosen.astype(jnp.float32) @ table)[:, None] for table in self._tables(vectors.shape[1])]
        return self._mixed(weights, vectors, key)[:, 0]

    def _tables(self, length: int) -> list[np.ndarray]:
        """Return, for each decay, the weight `(length, length)` that each position gives each earlier one."""
        ages = np.subtract.outer(np.arange(length), np.arange(length)) - 1
        return [np.where(ages >= 0, decay ** ages.clip(0), 0).astype(np.float32) for decay in self.decays]

    def _mixed(self, weights: Sequence[jax.Array], vectors: jax.Array, key: jax.Array | None) -> jax.Array:
        vectors = apply_dropout(standardized(vectors), self.dropout, key)
        mixed = jnp.zeros((), jnp.float32)
        for index, own in enumerate(weights):
            totals = jnp.maximum(own.sum(axis=2, keepdims=True), 1)
            mixed += matmul(own * jax.lax.rsqrt(totals), vectors) * self.gains[index]
        return OUTPUT_SCALE * mixed
