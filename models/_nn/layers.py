"""The dense layers that the models share. They take whole batches, and need no `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .batch_norm import BatchNorm


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute `a @ b`. If the default matmul precision is bfloat16, round the operands to it on any device."""
    if jax.default_matmul_precision.value != "bfloat16":
        return a @ b
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def affine(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """Compute `x @ weight + bias`, with a backward pass whose sums over the rows are all matrix products."""
    return matmul(x, weight) + bias


def _affine_gradients(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, ...]:
    x, weight = saved
    return matmul(g, weight.T), matmul(x.T, g), jnp.ones(len(g), g.dtype) @ g


affine.defvjp(lambda x, weight, bias: (matmul(x, weight) + bias, (x, weight)), _affine_gradients)


class Dense(eqx.Module):
    """A linear layer, `x @ weight + bias`, from `(n, inputs)` to `(n, outputs)`, with Xavier initialization."""

    weight: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, outputs: int, *, key: jax.Array) -> None:
        self.weight = jax.nn.initializers.glorot_uniform()(key, (inputs, outputs), jnp.float32)
        self.bias = jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return affine(x, self.weight, self.bias)


class MLP(eqx.Module):
    """A multilayer perceptron. Each hidden layer is linear, then optional batch norm, ReLU and dropout.

    Args:
        inputs: The width of the input.
        hidden: The widths of the hidden layers.
        outputs: The width of a final linear layer, or None for no such layer.
        key: The random key for the initial weights.
        dropout: The fraction of hidden units that are dropped in training.
        batch_norm: Whether the hidden layers have batch normalization.

    Raises:
        ValueError: If `dropout` isn't at least 0 and below 1.

    Examples:
        >>> models.MLP(4, [8], outputs=1, key=jax.random.key(0))(np.ones((3, 4))).shape
        (3, 1)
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
        check_dropout(dropout)
        widths = [inputs, *hidden] if outputs is None else [inputs, *hidden, outputs]
        layers = [Dense(a, b, key=jax.random.fold_in(key, i)) for i, (a, b) in enumerate(pairwise(widths))]
        self.layers = tuple(layers[: len(hidden)])
        self.head = None if outputs is None else layers[-1]
        self.norms = tuple(map(BatchNorm, hidden)) if batch_norm else ()
        self.dropout = dropout
        self.outputs = widths[-1]

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Apply the layers.

        Args:
            x: The inputs, `(n, inputs)`.
            key: A random key, which selects training mode: dropout is on, and batch norm uses the batch's statistics.
                Without a key, batch norm uses the running averages that `Trainer` maintains.

        Returns:
            The outputs, `(n, outputs)`, or the last hidden layer's if `outputs` is None.
        """
        for i, layer in enumerate(self.layers):
            x = layer(x)
            if self.norms:
                x = self.norms[i](x, training=key is not None)
            x = apply_dropout(jax.nn.relu(x), self.dropout, branch_key(key, i))
        return x if self.head is None else self.head(x)


def check_dropout(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}.")


def apply_dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Apply dropout, unless `key` is None.

    The mask is a keyed hash of each position, which XLA can fuse. Threefry's loop would take a fifth of a step on a
    CPU.
    """
    if key is None or not rate:
        return x
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + first
    for shift, factor, salt in ((16, 0x85EBCA6B, second), (13, 0xC2B2AE35, first), (16, 0x9E3779B1, second)):
        bits = ((bits ^ (bits >> shift)) * np.uint32(factor)) ^ salt
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def branch_key(key: jax.Array | None, branch: int) -> jax.Array | None:
    """Derive the key for one branch of a model. Outside training, `key` and the result are None."""
    return None if key is None else jax.random.fold_in(key, branch)


def pairwise_interactions(vectors: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Sum the dot products of all pairs of fields, from `(n, fields, dim)` to `(n,)`, in linear time.

    With `weights`, `(dim, outputs)`, each output weights the dimensions differently, and the result is `(n, outputs)`.
    """
    by_dimension = jnp.square(vectors.sum(axis=1)) - jnp.square(vectors).sum(axis=1)
    return 0.5 * (by_dimension.sum(axis=1) if weights is None else by_dimension @ weights)
