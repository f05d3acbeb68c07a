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
    """A cross network in parallel with an `MLP`, under one linear head. It maps a batch to logits `(n,)`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        cross_layers: The number of cross layers, each of which computes `x = x0 * (x W + b) + x`.
        hidden: The widths of the MLP's layers.
        **options: `dropout` and `batch_norm`, as for `MLP`.

    Examples:
        >>> model = models.DCNv2(models.FieldSpec(rows=5, ids=2), cross_layers=1, hidden=[8], key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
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
        self.cross = tuple(Dense(spec.width, spec.width, key=layer_key) for layer_key in cross_keys)
        self.deep = MLP(spec.width, hidden, None, key=deep_key, **options)
        self.head = Dense(spec.width + self.deep.outputs, self.fields.head.width, key=head_key)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        x = x0 = concat_features(self.fields.vectors(batch), batch["numbers"])
        for layer in self.cross:
            x = x0 * layer(x) + x
        both = jnp.concatenate([x, self.deep(x0, key=key)], axis=1)
        return self.fields.head.shaped(self.head(both))
