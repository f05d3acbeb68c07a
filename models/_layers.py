"""Dense parts that models share. They take whole batches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp

from ._batch_norm import BatchNorm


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
    """From `(n, inputs)` to `(n, outputs)`: the `hidden` layers, and a linear head unless `outputs` is None.

    A hidden layer is linear, batch norm if asked for, ReLU and dropout. A call with a `key` is one in training,
    with dropout and the batch's own statistics; `Trainer` keeps their running averages for the other calls.
    """

    layers: tuple[Dense, ...]
    norms: tuple[BatchNorm, ...]
    head: Dense | None
    dropout: float = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int | None = 1,
        *,
        key: jax.Array,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
        widths = [inputs, *hidden, *([] if outputs is None else [outputs])]
        layers = [Dense(a, b, key=jax.random.fold_in(key, i)) for i, (a, b) in enumerate(pairwise(widths))]
        self.layers, self.head = tuple(layers[: len(hidden)]), None if outputs is None else layers[-1]
        self.norms = tuple(map(BatchNorm, hidden)) if batch_norm else ()
        self.dropout, self.outputs = dropout, widths[-1]

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        for i, layer in enumerate(self.layers):
            x = layer(x)
            x = jax.nn.relu(self.norms[i](x, training=key is not None) if self.norms else x)
            if key is not None and self.dropout:
                x = _dropped(x, self.dropout, jax.random.fold_in(key, i))
        return x if self.head is None else self.head(x)


def _dropped(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def fork(key: jax.Array | None, branch: int) -> jax.Array | None:
    """A key for one of a model's branches, in training."""
    return None if key is None else jax.random.fold_in(key, branch)


def pairwise_interactions(vectors: jax.Array) -> jax.Array:
    """The sum of dot products over all pairs of fields, from `(n, fields, dim)` to `(n,)`, in linear time."""
    return 0.5 * (jnp.square(vectors.sum(axis=1)) - jnp.square(vectors).sum(axis=1)).sum(axis=1)
