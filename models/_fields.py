"""The input side that click models share: a vector for each field, and the linear part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ._embedding import Embedding, pool


class Bag(NamedTuple):
    """A field of several ids, `batch[name]`, int `(n, length)` with 0 for padding, pooled by `combiner`.

    `weights` names the batch's float32 `(n, length)` that weighs them. `table` is `(name, rows, dim)` of a table
    of its own, which bags with the same one share.
    """

    name: str
    combiner: str = "mean"
    weights: str | None = None
    table: tuple[str, int, int] | None = None


class OwnTable(eqx.Module):
    embedding: Embedding
    linear: Embedding
    projection: jax.Array


class Fields(eqx.Module):
    embedding: Embedding
    linear: Embedding
    linear_numbers: jax.Array
    tables: dict[str, OwnTable]
    bags: tuple[Bag, ...] = eqx.field(static=True)

    def __init__(self, rows: int, numbers: int, bags: Sequence[Bag], dim: int, *, key: jax.Array) -> None:
        def pair(rows: int, dim: int, inputs: list[str], key: jax.Array) -> tuple[Embedding, Embedding]:
            return (
                Embedding(rows, dim, key=key, inputs=inputs, padding_id=0),
                Embedding(rows, 1, key=key, inputs=inputs, padding_id=0, scale=0.0),
            )

        self.bags, self.tables = tuple(bags), {}
        self.embedding, self.linear = pair(rows, dim, ["ids", *(bag.name for bag in bags if not bag.table)], key)
        self.linear_numbers = jnp.zeros(numbers, jnp.float32)
        for index, table in enumerate(dict.fromkeys(bag.table for bag in bags if bag.table)):
            name, own_rows, own_dim = table
            table_key, projection_key = jax.random.split(jax.random.fold_in(key, index))
            self.tables[name] = OwnTable(
                *pair(own_rows, own_dim, [bag.name for bag in bags if bag.table == table], table_key),
                jax.nn.initializers.glorot_uniform()(projection_key, (own_dim, dim), jnp.float32),
            )

    def __call__(self, batch: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
        """Vectors `(n, fields + bags, dim)`, and the linear part's logits `(n,)`."""
        vectors = [self.embedding(batch["ids"])]
        linear = self.linear(batch["ids"])[..., 0].sum(axis=1) + batch["numbers"] @ self.linear_numbers
        for bag in self.bags:
            ids, own = batch[bag.name], self.tables[bag.table[0]] if bag.table else None
            weights = jnp.where(ids == 0, 0, batch[bag.weights] if bag.weights else 1)
            vector = pool((own or self).embedding(ids), weights, bag.combiner)
            vectors.append((vector @ own.projection if own else vector)[:, None])
            linear += pool((own or self).linear(ids), weights, bag.combiner)[:, 0]
        return jnp.concatenate(vectors, axis=1), linear
