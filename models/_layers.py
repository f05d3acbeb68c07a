"""Dense parts that models share. They take whole batches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp


@jax.custom_vjp
def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ weight + bias


def _affine_gradients(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, ...]:
    x, weight = saved
    # XLA's fastest product on a CPU takes no transposed left side, and the barrier keeps the transpose apart.
    return g @ weight.T, jax.lax.optimization_barrier(x.T) @ g, jnp.ones(len(g), g.dtype) @ g


_affine.defvjp(lambda x, weight, bias: (x @ weight + bias, (x, weight)), _affine_gradients)


class Dense(eqx.Module):
    """`x @ weight + bias`, from `(n, inputs)` to `(n, outputs)`, with Xavier weights."""

    weight: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, outputs: int, *, key: jax.Array) -> None:
        self.weight = jax.nn.initializers.glorot_uniform()(key, (inputs, outputs), jnp.float32)
        self.bias = jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _affine(x, self.weight, self.bias)


class MLP(eqx.Module):
    """ReLU layers and a linear head, from `(n, inputs)` to `(n,)`. Dropout is on when `key` is given."""

    layers: tuple[Dense, ...]
    head: Dense
    dropout: float = eqx.field(static=True)

    def __init__(self, inputs: int, hidden: Sequence[int], *, key: jax.Array, dropout: float = 0.0) -> None:
        widths = [inputs, *hidden, 1]
        layers = [Dense(a, b, key=jax.random.fold_in(key, i)) for i, (a, b) in enumerate(pairwise(widths))]
        self.layers, self.head = tuple(layers[:-1]), layers[-1]
        self.dropout = dropout

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        for i, layer in enumerate(self.layers):
            x = jax.nn.relu(layer(x))
            if key is not None and self.dropout:
                keep = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - self.dropout, x.shape)
                x = jnp.where(keep, x / (1 - self.dropout), 0)
        return self.head(x)[:, 0]


def pairwise_interactions(vectors: jax.Array) -> jax.Array:
    """The sum of dot products over all pairs of fields, from `(n, fields, dim)` to `(n,)`, in linear time."""
    return 0.5 * (jnp.square(vectors.sum(axis=1)) - jnp.square(vectors).sum(axis=1)).sum(axis=1)
