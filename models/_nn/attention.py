"""Causal self-attention, in which a position attends only to itself and to earlier positions."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .layers import Dense, apply_dropout, branch_key, matmul

DISTANCE_BUCKETS = 16  # buckets of distance: one for each distance up to 3, and then two for each doubling
FEED_FORWARD_RATIO = 4  # the feed-forward layer's width, as a multiple of `dim`
INITIAL_BIAS_STEP = 0.25  # how much the initial attention bias falls from one bucket to the next


class LayerNorm(eqx.Module):
    gain: jax.Array
    bias: jax.Array

    def __init__(self, dim: int) -> None:
        self.gain = jnp.ones(dim, jnp.float32)
        self.bias = jnp.zeros(dim, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + 1e-8) * self.gain + self.bias


class CausalBlock(eqx.Module):
    """A transformer block on `(n, length, dim)`. Each head learns a bias for the distance between positions."""

    attention_norm: LayerNorm
    into_heads: Dense
    by_distance: jax.Array
    from_heads: Dense
    forward_norm: LayerNorm
    widen: Dense
    narrow: Dense
    dropout: float = eqx.field(static=True)

    def __init__(self, dim: int, heads: int, dropout: float, *, key: jax.Array) -> None:
        keys = iter(jax.random.split(key, 4))
        self.attention_norm = LayerNorm(dim)
        self.into_heads = Dense(dim, 3 * dim, key=next(keys))
        self.by_distance = jnp.tile(-INITIAL_BIAS_STEP * jnp.arange(DISTANCE_BUCKETS, dtype=jnp.float32), (heads, 1))
        self.from_heads = Dense(dim, dim, key=next(keys))
        self.forward_norm = LayerNorm(dim)
        self.widen = Dense(dim, FEED_FORWARD_RATIO * dim, key=next(keys))
        self.narrow = Dense(FEED_FORWARD_RATIO * dim, dim, key=next(keys))
        self.dropout = dropout

    def __call__(self, x: jax.Array, sequences: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Apply the block. A position attends only to those with the same id in `sequences`, `(n, length)`."""
        flat = jax.lax.collapse(x, 0, 2)
        attended = self._attend(self.into_heads(self.attention_norm(flat)), sequences, branch_key(key, 0))
        flat += apply_dropout(self.from_heads(attended), self.dropout, branch_key(key, 1))
        wide = apply_dropout(jax.nn.relu(self.widen(self.forward_norm(flat))), self.dropout, branch_key(key, 2))
        return (flat + apply_dropout(self.narrow(wide), self.dropout, branch_key(key, 3))).reshape(x.shape)

    def _attend(self, projected: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        rows, length = sequences.shape
        heads = len(self.by_distance)
        width = projected.shape[1] // (3 * heads)
        queries, keys, values = projected.reshape(rows, length, 3, heads, width).transpose(2, 0, 3, 1, 4)
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        # This is a one-hot product and not a gather, whose gradient would be a scatter.
        bias = self.by_distance @ jax.nn.one_hot(
            _distance_buckets(distances).ravel(), DISTANCE_BUCKETS, dtype=jnp.float32, axis=0
        )
        logits = matmul(queries, keys.swapaxes(2, 3)) * width**-0.5 + bias.reshape(heads, length, length)
        mask = (sequences[:, :, None] == sequences[:, None]) & (distances >= 0)
        weights = apply_dropout(jax.nn.softmax(jnp.where(mask[:, None], logits, -jnp.inf)), self.dropout, key)
        return matmul(weights, values).swapaxes(1, 2).reshape(rows * length, heads * width)


def _distance_buckets(distances: np.ndarray) -> np.ndarray:
    """Map each distance to the index of its bucket."""
    starts = [1, 2, 3, *(factor << doubling for doubling in range(1, 7) for factor in (2, 3))]
    return np.searchsorted(starts, distances, "right").astype(np.int32)
