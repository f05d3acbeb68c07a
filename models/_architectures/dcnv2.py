"""DCN V2, in its parallel form (Wang et al., 2021, arXiv:2008.13535)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp

from .._nn.layers import MLP, Dense
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class DCNv2(Body):
    """`cross_layers` of `x = x0 * (x W + b) + x` beside an `MLP`, which gets `hidden` and `options`.

    It maps a batch of `spec` to logits `(n,)`, by one linear head over both.
    """

    cross: tuple[Dense, ...]
    deep: MLP
    head: Dense

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        cross_layers: int = 3,
        hidden: Sequence[int] = (256, 128),
        **options: Unpack[DeepOptions],
    ) -> None:
        fields_key, deep_key, head_key, *cross_keys = jax.random.split(key, 3 + cross_layers)
        self.fields = Fields(spec, key=fields_key, linear=False)
        self.cross = tuple(Dense(spec.width, spec.width, key=own) for own in cross_keys)
        self.deep = MLP(spec.width, hidden, None, key=deep_key, **options)
        self.head = Dense(spec.width + self.deep.outputs, self.fields.head.width, key=head_key)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        x = first = concat_features(self.fields.vectors(batch), batch["numbers"])
        for layer in self.cross:
            x = first * layer(x) + x
        both = jnp.concatenate([x, self.deep(first, key=key)], axis=1)
        return self.fields.head.shaped(self.head(both))
