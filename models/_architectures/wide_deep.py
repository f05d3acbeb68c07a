"""Wide & Deep (Cheng et al., 2016, arXiv:1606.07792)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Unpack

import jax

from .._nn.layers import MLP
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class WideDeep(Body):
    """The sum of a linear model and an `MLP`. It maps a batch to logits `(n,)`.

    To give the wide part feature crosses, add them to the batch as ordinary fields.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        hidden: The widths of the MLP's hidden layers.
        **options: `dropout` and `batch_norm`, as for `MLP`.

    Examples:
        >>> model = models.WideDeep(models.FieldSpec(rows=5, ids=2), hidden=[8], key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
    """

    deep: MLP

    _adds_pairs: ClassVar[bool] = False

    def __init__(
        self, spec: FieldSpec, *, key: jax.Array, hidden: Sequence[int] = (256, 128), **options: Unpack[DeepOptions]
    ) -> None:
        fields_key, deep_key = jax.random.split(key)
        self.fields = Fields(spec, key=fields_key, pairs=self._adds_pairs)
        self.deep = MLP(spec.width, hidden, self.fields.head.width, key=deep_key, **options)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        deep = self.deep(concat_features(self.fields.vectors(batch), batch["numbers"]), key=key)
        return self.fields.wide(batch) + self.fields.head.shaped(deep)
