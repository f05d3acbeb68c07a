"""Dense parts that models share. They take whole batches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .batch_norm import BatchNorm


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Under `jax.default_matmul_precision("bfloat16")` the factors are rounded, on any device."""
    if jax.default_matmul_precision.value != "bfloat16":
        return a @ b
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def affine(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return product(x, weight) + bias


def _affine_gradients(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, ...]:
    x, weight = saved
    return product(g, weight.T), product(x.T, g), jnp.ones(len(g), g.dtype) @ g


affine.defvjp(lambda x, weight, bias: (product(x, weight) + bias, (x, weight)), _affine_gradients)


class Dense(eqx.Module):
    """`x @ weight + bias`, from `(n, inputs)` to `(n, outputs)`, with Xavier weights."""

    weight: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, outputs: int, *, key: jax.Array) -> None:
        self.weight = jax.nn.initializers.glorot_uniform()(key, (inputs, outputs), jnp.float32)
        self.bias = jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return affine(x, self.weight, self.bias)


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
        self.layers = tuple(layers[: len(hidden)])
        self.head = None if outputs is None else layers[-1]
        self.norms = tuple(map(BatchNorm, hidden)) if batch_norm else ()
        self.dropout = dropout
        self.outputs = widths[-1]

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        for i, layer in enumerate(self.layers):
            x = layer(x)
            x = jax.nn.relu(self.norms[i](x, training=key is not None) if self.norms else x)
            x = apply_dropout(x, self.dropout, branch_key(key, i))
        return x if self.head is None else self.head(x)


def apply_dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """The mask is a keyed hash of each place, which XLA fuses. Threefry's loop would take a fifth of a CPU's step."""
    if key is None or not rate:
        return x
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + first
    for shift, factor, salt in ((16, 0x85EBCA6B, second), (13, 0xC2B2AE35, first), (16, 0x9E3779B1, second)):
        bits = (bits ^ bits >> shift) * np.uint32(factor) ^ salt
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def branch_key(key: jax.Array | None, branch: int) -> jax.Array | None:
    """A key for one of a model's branches, in training."""
    return None if key is None else jax.random.fold_in(key, branch)


def pairwise_interactions(vectors: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """The sum of dot products over all pairs of fields, from `(n, fields, dim)` to `(n,)`, in linear time.

    With `weights` `(dim, outputs)`, a weighted sum for each output, `(n, outputs)`.
    """
    by_dimension = jnp.square(vectors.sum(axis=1)) - jnp.square(vectors).sum(axis=1)
    return 0.5 * (by_dimension.sum(axis=1) if weights is None else by_dimension @ weights)
