"""DeepFM (Guo et al., 2017, arXiv:1703.04247)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ._fields import Bag, Fields
from ._layers import MLP, pairwise_interactions


class DeepFM(eqx.Module):
    """The sum of a linear model, a factorization machine and an MLP, the last two on the same embeddings.

    A batch holds `ids`, int `(n, fields)`, `numbers`, float32 `(n, numbers)`, and an entry for each of `bags`.
    All fields index one table of `rows` rows, so each has its own range of ids; id 0 is padding. Numbers enter
    the linear part and the MLP.
    """

    fields: Fields
    deep: MLP

    def __init__(
        self,
        rows: int,
        fields: int,
        numbers: int = 0,
        *,
        key: jax.Array,
        bags: Sequence[Bag] = (),
        embedding_dim: int = 16,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
    ) -> None:
        fields_key, deep_key = jax.random.split(key)
        self.fields = Fields(rows, numbers, bags, embedding_dim, key=fields_key)
        self.deep = MLP((fields + len(bags)) * embedding_dim + numbers, hidden, key=deep_key, dropout=dropout)

    def __call__(self, batch: Mapping[str, Any], *, key: jax.Array | None = None) -> jax.Array:
        """Logits `(n,)`. Dropout is on when `key` is given."""
        vectors, linear = self.fields(batch)
        deep = self.deep(jnp.concatenate([jax.lax.collapse(vectors, 1), batch["numbers"]], axis=1), key=key)
        return linear + pairwise_interactions(vectors) + deep
