"""Factorization machines (Rendle, 2010)."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp

from .._nn.layers import pairwise_interactions
from .fields import Batch, Fields, FieldSpec


class FM(eqx.Module):
    """`LR`, plus the dot products of all pairs of fields. It maps a batch of `spec` to logits `(n,)`."""

    fields: Fields
    bias: jax.Array

    def __init__(self, spec: FieldSpec, *, key: jax.Array) -> None:
        self.fields, self.bias = Fields(spec, key=key), jnp.zeros((), jnp.float32)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        return self.bias + self.fields.wide(batch) + pairwise_interactions(self.fields.vectors(batch))
