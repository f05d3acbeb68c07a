"""Factorization machines (Rendle, 2010)."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from .._nn.types import Batch
from .body import Body
from .fields import Fields, FieldSpec


class FM(Body):
    """A factorization machine: `LR` plus the dot products of all pairs of fields. It maps a batch to logits `(n,)`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.

    Examples:
        >>> model = models.FM(models.FieldSpec(rows=5, ids=2), key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
    """

    bias: jax.Array

    def __init__(self, spec: FieldSpec, *, key: jax.Array) -> None:
        self.fields = Fields(spec, key=key, pairs=True)
        self.bias = jnp.zeros(self.fields.head.shape, jnp.float32)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        return self.bias + self.fields.wide(batch) + self.fields.pairs(self.fields.vectors(batch))
