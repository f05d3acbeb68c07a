"""Logistic or linear regression."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp

from .fields import Batch, Fields, FieldSpec


class LR(eqx.Module):
    """A bias, and a weight for each id and each number. It maps a batch of `spec` to logits `(n,)`."""

    fields: Fields
    bias: jax.Array

    def __init__(self, spec: FieldSpec, *, key: jax.Array) -> None:
        self.fields, self.bias = Fields(spec, key=key, vectors=False), jnp.zeros((), jnp.float32)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        return self.bias + self.fields.wide(batch)
