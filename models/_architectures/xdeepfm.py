"""xDeepFM (Lian et al., 2018, arXiv:1803.05170)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Unpack

import jax
import jax.numpy as jnp

from .._nn.layers import MLP, matmul
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class XDeepFM(Body):
    """The sum of a linear model, an `MLP` and a compressed interaction network. It maps a batch to logits `(n,)`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        cin: The number of feature maps in each layer of the interaction network. A map is a weighted sum of the
            elementwise products of the previous layer's maps with the fields.
        hidden: The widths of the MLP's hidden layers.
        **options: `dropout` and `batch_norm`, as for `MLP`.

    Raises:
        ValueError: If the spec has no fields, or `cin` is empty.

    Examples:
        >>> model = models.XDeepFM(models.FieldSpec(rows=5, ids=2), cin=[4], hidden=[8], key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
    """

    cin: tuple[jax.Array, ...]  # each (previous layer's maps * fields, maps)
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
        xavier = jax.nn.initializers.glorot_uniform()
        shapes = pairwise([spec.fields, *cin])
        self.fields = Fields(spec, key=fields_key)
        self.deep = MLP(spec.width, hidden, self.fields.head.width, key=deep_key, **options)
        self.cin = tuple(
            xavier(layer_key, (a * spec.fields, b)) for layer_key, (a, b) in zip(cin_keys, shapes, strict=True)
        )
        self.cin_head = xavier(head_key, (sum(cin), self.fields.head.width))

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        vectors = self.fields.vectors(batch)
        pooled = []
        maps = x0 = vectors.swapaxes(1, 2)
        for weight in self.cin:
            products = maps[..., None] * x0[:, :, None]  # (n, dim, maps, fields)
            maps = matmul(jax.lax.collapse(products, 2), weight)
            pooled.append(maps.sum(axis=1))
        deep = self.deep(concat_features(vectors, batch["numbers"]), key=key)
        wide = self.fields.wide(batch)
        interactions = jnp.concatenate(pooled, axis=1) @ self.cin_head
        return wide + self.fields.head.shaped(interactions + deep)
