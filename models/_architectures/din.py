"""The Deep Interest Network (Zhou et al., 2018, arXiv:1706.06978)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import jax

from .._nn.layers import MLP
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class DIN(Body):
    """An `MLP` over fields that include histories pooled by attention. It maps a batch to logits `(n,)`.

    The activation is ReLU, whereas the paper uses Dice.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        hidden: The widths of the MLP's hidden layers.
        **options: `dropout` and `batch_norm`, as for `MLP`.

    Raises:
        ValueError: If the spec has no bag with the combiner `attention`.

    Examples:
        >>> spec = models.FieldSpec(rows=5, ids=1, bags=[models.Bag("history", "attention", candidate=0)])
        >>> batch = {"ids": np.array([[3]]), "history": np.array([[1, 4, 0]]), "numbers": np.zeros((1, 0))}
        >>> models.DIN(spec, hidden=[8], key=jax.random.key(0))(batch).shape
        (1,)
    """

    deep: MLP

    def __init__(
        self, spec: FieldSpec, *, key: jax.Array, hidden: Sequence[int] = (256, 128), **options: Unpack[DeepOptions]
    ) -> None:
        if not any(bag.combiner == "attention" for bag in spec.bags):
            raise ValueError("DIN needs a history: a bag with the combiner 'attention' and a candidate.")
        fields_key, deep_key = jax.random.split(key)
        self.fields = Fields(spec, key=fields_key, linear=False)
        self.deep = MLP(spec.width, hidden, self.fields.head.width, key=deep_key, **options)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        deep = self.deep(concat_features(self.fields.vectors(batch), batch["numbers"]), key=key)
        return self.fields.head.shaped(deep)
