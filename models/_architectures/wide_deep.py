"""Wide & Deep (Cheng et al., 2016, arXiv:1606.07792)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax

from .._nn.layers import MLP
from .fields import Batch, Fields, FieldSpec, side_by_side


class WideDeep(eqx.Module):
    """The sum of a linear model and an `MLP`, which gets `hidden` and `options`.

    It maps a batch of `spec` to logits `(n,)`. Crosses for the wide part are features like any other.
    """

    fields: Fields
    deep: MLP

    def __init__(self, spec: FieldSpec, *, key: jax.Array, hidden: Sequence[int] = (256, 128), **options: Any) -> None:
        fields_key, deep_key = jax.random.split(key)
        self.fields, self.deep = Fields(spec, key=fields_key), MLP(spec.width, hidden, key=deep_key, **options)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        deep = self.deep(side_by_side(self.fields.vectors(batch), batch["numbers"]), key=key)[:, 0]
        return self.fields.wide(batch) + deep
