"""Causal self-attention, in which a position attends only to itself and to earlier positions."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .layers import Dense, apply_dropout, branch_key, matmul

BUCKET_STARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)  # The distance 0 has a bucket too.
DISTANCE_BUCKETS = len(BUCKET_STARTS) + 1
FEED_FORWARD_RATIO = 4  # the feed-forward layer's width, as a multiple of `dim`
INITIAL_BIAS_STEP = 0.25  # how much the initial attention bias falls from one bucket to the next


def standardized(x: jax.Array) -> jax.Array:
    """Give each vector along the last axis a mean of 0 and a variance of 1."""
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(centred).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-8)


class LayerNorm(eqx.Module):
    gain: jax.Array
    bias: jax.Array

    def __init__(self, dim: int) -> None:
        self.gain = jnp.ones(dim, jnp.float32)
        self.bias = jnp.zeros(dim, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return standardized(x) * self.gain + self.bias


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
        return self._feed_forward(flat, attended, key).reshape(x.shape)

    def at(self, x: jax.Array, is_chosen: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Compute the output `(n, dim)` of only the position that `is_chosen`, `(n, length)`, marks in each row.

        Each row is one sequence. The query is mapped back through the keys' weights, and the values' weights are
        applied after the weighted sum, so no other position needs a projection.
        """
        rows, length, dim = x.shape
        heads = len(self.by_distance)
        width = dim // heads
        _, key_weights, value_weights = self.into_heads.weight.reshape(dim, 3, heads, width).transpose(1, 2, 0, 3)
        chosen = jnp.where(is_chosen[..., None], x, 0).sum(axis=1)
        queries = self.into_heads(self.attention_norm(chosen))[:, :dim].reshape(rows, heads, width).swapaxes(0, 1)
        mapped_queries = matmul(queries, key_weights.swapaxes(1, 2)).swapaxes(0, 1)

        # The keys' bias adds the same amount to all of a row's logits, so it is left out.
        inputs = self.attention_norm(x)
        one_hot = is_chosen.astype(jnp.float32)
        bias = one_hot @ self._bias(length).swapaxes(0, 1).reshape(length, heads * length)
        logits = matmul(mapped_queries, inputs.swapaxes(1, 2)) * width**-0.5 + bias.reshape(rows, heads, length)
        is_visible = one_hot @ np.tri(length, dtype=np.float32) > 0
        weights = jax.nn.softmax(jnp.where(is_visible[:, None], logits, -jnp.inf))
        weights = apply_dropout(weights, self.dropout, branch_key(key, 0))

        values = matmul(matmul(weights, inputs).swapaxes(0, 1), value_weights).swapaxes(0, 1)
        return self._feed_forward(chosen, values.reshape(rows, dim) + self.into_heads.bias[2 * dim :], key)

    def _feed_forward(self, flat: jax.Array, attended: jax.Array, key: jax.Array | None) -> jax.Array:
        """Add the attention's result to the inputs, and then the feed-forward layer's. All are `(n, dim)`."""

        def dropout(values: jax.Array, branch: int) -> jax.Array:
            return apply_dropout(values, self.dropout, branch_key(key, branch))

        flat += dropout(self.from_heads(attended), 1)
        hidden = dropout(jax.nn.relu(self.widen(self.forward_norm(flat))), 2)
        return flat + dropout(self.narrow(hidden), 3)

    def _bias(self, length: int) -> jax.Array:
        """Return each head's bias for each pair of positions, as `(heads, length, length)`."""
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        buckets = np.searchsorted(BUCKET_STARTS, distances.ravel(), "right").astype(np.int32)
        # This is a one-hot product and not a gather, whose gradient would be a scatter.
        bias = self.by_distance @ jax.nn.one_hot(buckets, DISTANCE_BUCKETS, dtype=jnp.float32, axis=0)
        return bias.reshape(-1, length, length)

    def _attend(self, projected: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        """Run multi-head attention, from queries, keys and values `(n * length, 3 * dim)` to `(n * length, dim)`."""
        rows, length = sequences.shape
        heads = len(self.by_distance)
        width = projected.shape[1] // (3 * heads)
        queries, keys, values = projected.reshape(rows, length, 3, heads, width).transpose(2, 0, 3, 1, 4)
        logits = matmul(queries, keys.swapaxes(2, 3)) * width**-0.5 + self._bias(length)
        mask = (sequences[:, :, None] == sequences[:, None]) & np.tri(length, dtype=bool)
        weights = jax.nn.softmax(jnp.where(mask[:, None], logits, -jnp.inf))
        weights = apply_dropout(weights, self.dropout, key)
        return matmul(weights, values).swapaxes(1, 2).reshape(rows * length, heads * width)
