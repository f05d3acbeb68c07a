"""DeepFM (Guo et al., 2017, arXiv:1703.04247)."""

from __future__ import annotations

from typing import ClassVar

import jax

from .._nn.types import Batch
from .fields import concat_features
from .wide_deep import WideDeep


class DeepFM(WideDeep):
    """`WideDeep` plus the dot products of all pairs of fields. It maps a batch to logits `(n,)`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        hidden: The widths of the MLP's hidden layers.
        **options: `dropout` and `batch_norm`, as for `MLP`.

    Examples:
        >>> model = models.DeepFM(models.FieldSpec(rows=5, ids=2), hidden=[8], key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
    """

    _adds_pairs: ClassVar[bool] = True

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        vectors = self.fields.vectors(batch)
        deep = self.deep(concat_features(vectors, batch["numbers"]), key=key)
        return self.fields.wide(batch) + self.fields.pairs(vectors) + self.fields.head.shaped(deep)
