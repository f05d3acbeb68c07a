"""xDeepFM (Lian et al., 2018, arXiv:1803.05170)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Unpack

import jax
import jax.numpy as jnp

from .._nn.layers import MLP, product
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class XDeepFM(Body):
    """A linear model, an `MLP` with `hidden` and `options`, and a compressed interaction network, added up.

    That network's layers have `cin` maps each: weighted sums of the elementwise products of the layer before with
    the fields. It maps a batch of `spec` to logits `(n,)`.
    """

    cin: tuple[jax.Array, ...]  # (maps before * fields, maps)
    cin_head: jax.Array
    deep: MLP

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        cin: Sequence[int] = (32, 32),
        hidden: Sequence[int] = (256, 128),
        **options: Unpack[DeepOptions],
    ) -> None:
        if not spec.fields or not cin:
            raise ValueError("xDeepFM needs a categorical field, and a layer in cin.")
        fields_key, deep_key, head_key, *cin_keys = jax.random.split(key, 3 + len(cin))
        draw = jax.nn.initializers.glorot_uniform()
        shapes = pairwise([spec.fields, *cin])
        self.fields = Fields(spec, key=fields_key)
        self.deep = MLP(spec.width, hidden, self.fields.head.width, key=deep_key, **options)
        self.cin = tuple(draw(own, (a * spec.fields, b)) for own, (a, b) in zip(cin_keys, shapes, strict=True))
        self.cin_head = draw(head_key, (sum(cin), self.fields.head.width))

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        vectors = self.fields.vectors(batch)
        pooled = []
        maps = first = vectors.swapaxes(1, 2)
        for weight in self.cin:
            maps = product(jax.lax.collapse(maps[..., None] * first[:, :, None], 2), weight)
            pooled.append(maps.sum(axis=1))
        deep = self.deep(concat_features(vectors, batch["numbers"]), key=key)
        return self.fields.wide(batch) + self.fields.head.shaped(jnp.concatenate(pooled, axis=1) @ self.cin_head + deep)
