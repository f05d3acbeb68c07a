"""The input side that the built-in models share: a vector for each field, and the linear part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._nn.embedding import Embedding
from .._nn.pooling import COMBINERS, AttentionPool, pool
from .._nn.recurrent import CELLS, Recurrent

Batch = Mapping[str, Any]

POOLINGS = (*COMBINERS, *CELLS, *(f"bi{cell}" for cell in CELLS), "attention")


@dataclass(frozen=True)
class Bag:
    """A field of several ids, `batch[name]`, int `(n, length)`, padded at the end with 0.

    `combiner` is `sum`, `mean` or `sqrtn`; the last state of an `rnn`, `lstm` or `gru`; the sum of both
    directions' for `birnn`, `bilstm` or `bigru`; or `attention` against the field at the index `candidate`.
    `weights` names the batch's float32 `(n, length)` that weighs the ids. `table` is `(name, rows, dim)` of a
    table of its own, which bags with the same one share.
    """

    name: str
    combiner: str = "mean"
    _: KW_ONLY
    weights: str | None = None
    table: tuple[str, int, int] | None = None
    candidate: int | None = None

    def __post_init__(self) -> None:
        if self.combiner not in POOLINGS:
            raise ValueError(f"a bag's combiner is one of {', '.join(POOLINGS)}, not {self.combiner!r}.")


@dataclass(frozen=True)
class FieldSpec:
    """The batches that a built-in model takes, and how it embeds them.

    A batch holds `ids`, int `(n, ids)`, `numbers`, float32 `(n, numbers)`, and an entry for each of `bags`. The
    fields are the columns of `ids`, and then the bags. They index one table of `rows` vectors of `dim` floats, so
    each has its own range of ids; id 0 is padding. `scale` and `max_norm` are as for `Embedding`.
    """

    rows: int
    ids: int
    numbers: int = 0
    _: KW_ONLY
    bags: Sequence[Bag] = ()
    dim: int = 16
    scale: float = 0.01
    max_norm: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bags", tuple(self.bags))
        attending = [self.ids + index for index, bag in enumerate(self.bags) if bag.combiner == "attention"]
        for bag in (self.bags[index - self.ids] for index in attending):
            if bag.candidate not in range(self.fields) or bag.candidate in attending:
                raise ValueError(
                    f"the bag {bag.name!r} needs a candidate: the index of one of the {self.fields} fields, that isn't "
                    f"pooled by attention itself. Got {bag.candidate}."
                )

    @property
    def fields(self) -> int:
        return self.ids + len(self.bags)

    @property
    def width(self) -> int:
        """Of all fields' vectors and the numbers, side by side."""
        return self.fields * self.dim + self.numbers


class OwnTable(eqx.Module):
    embedding: Embedding | None
    linear: Embedding | None
    projection: jax.Array | None


class Fields(eqx.Module):
    """A model leaves out the `vectors` or the `linear` part if it has no use for them."""

    embedding: Embedding | None
    linear: Embedding | None
    linear_numbers: jax.Array | None
    tables: dict[str, OwnTable]
    pools: dict[str, Any]
    spec: FieldSpec = eqx.field(static=True)

    def __init__(self, spec: FieldSpec, *, key: jax.Array, vectors: bool = True, linear: bool = True) -> None:
        def pair(rows: int, dim: int, inputs: list[str], key: jax.Array) -> list[Embedding | None]:
            common: dict[str, Any] = {"key": key, "inputs": inputs, "padding_id": 0}
            return [
                Embedding(rows, dim, scale=spec.scale, max_norm=spec.max_norm, **common) if vectors else None,
                Embedding(rows, 1, scale=0.0, **common) if linear else None,
            ]

        self.spec, self.tables, bags = spec, {}, spec.bags
        self.embedding, self.linear = pair(spec.rows, spec.dim, ["ids", *(b.name for b in bags if not b.table)], key)
        self.linear_numbers = jnp.zeros(spec.numbers, jnp.float32) if linear else None
        for index, table in enumerate(dict.fromkeys(bag.table for bag in bags if bag.table)):
            name, rows, dim = table
            table_key, projection_key = jax.random.split(jax.random.fold_in(key, index))
            own, own_linear = pair(rows, dim, [bag.name for bag in bags if bag.table == table], table_key)
            projection = jax.nn.initializers.glorot_uniform()(projection_key, (dim, spec.dim), jnp.float32)
            self.tables[name] = OwnTable(own, own_linear, projection if vectors else None)
        self.pools = {
            bag.name: _learned_pool(bag.combiner, spec.dim, jax.random.fold_in(key, len(bags) + index))
            for index, bag in enumerate(bags)
            if vectors and bag.combiner not in COMBINERS
        }

    def vectors(self, batch: Batch) -> jax.Array:
        """`(n, fields, dim)`."""
        assert self.embedding is not None
        plain, bags = self.embedding(batch["ids"]), self.spec.bags
        pooled: dict[int | None, jax.Array] = {}
        for index, bag in sorted(enumerate(bags, self.spec.ids), key=lambda item: item[1].combiner == "attention"):
            owner, mask, weights = self._bag(bag, batch)
            items = owner.embedding(batch[bag.name])
            if bag.combiner in COMBINERS:
                items = pool(items, bag.combiner, weights=weights, mask=mask)
            elif weights is not None:
                items = items * weights[..., None]
            items = items @ owner.projection if bag.table else items
            if bag.combiner == "attention":
                candidate = pooled[bag.candidate] if bag.candidate in pooled else plain[:, bag.candidate]
                items = self.pools[bag.name](items, candidate, mask=mask)
            elif bag.combiner not in COMBINERS:
                last = self.pools[bag.name](items, mask.sum(axis=1))[1]
                items = sum(jnp.split(last, last.shape[1] // self.spec.dim, axis=1))
            pooled[index] = items
        return jnp.concatenate(
            [plain, *(pooled[index][:, None] for index in range(self.spec.ids, self.spec.fields))], axis=1
        )

    def wide(self, batch: Batch) -> jax.Array:
        """The linear part, `(n,)`. It takes the mean of a bag whose pooling is learned."""
        assert self.linear is not None
        total = self.linear(batch["ids"])[..., 0].sum(axis=1) + batch["numbers"] @ self.linear_numbers
        for bag in self.spec.bags:
            owner, mask, weights = self._bag(bag, batch)
            combiner = bag.combiner if bag.combiner in COMBINERS else "mean"
            total += pool(owner.linear(batch[bag.name]), combiner, weights=weights, mask=mask)[:, 0]
        return total

    def _bag(self, bag: Bag, batch: Batch) -> tuple[Any, Any, Any]:
        owner = self.tables[bag.table[0]] if bag.table else self
        return owner, batch[bag.name] != 0, batch[bag.weights] if bag.weights else None


def side_by_side(vectors: jax.Array, numbers: jax.Array) -> jax.Array:
    """`(n, fields * dim + numbers)`, from `(n, fields, dim)` and `(n, numbers)`."""
    return jnp.concatenate([jax.lax.collapse(vectors, 1), numbers], axis=1)


@dataclass(frozen=True)
class Side:
    """Some of a batch's inputs, such as the user's: indices of its `fields`, and of its `numbers`."""

    fields: Sequence[int] = ()
    numbers: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(self.fields))
        object.__setattr__(self, "numbers", tuple(self.numbers))

    def _width(self, spec: FieldSpec) -> int:
        if not (set(self.fields) <= set(range(spec.fields)) and set(self.numbers) <= set(range(spec.numbers))):
            raise ValueError(f"{self} doesn't fit batches with {spec.fields} fields and {spec.numbers} numbers.")
        return len(self.fields) * spec.dim + len(self.numbers)

    def _pick(self, vectors: jax.Array, numbers: jax.Array) -> jax.Array:
        # Slices, since the gradient of a gather is a scatter.
        return jnp.concatenate([*(vectors[:, i] for i in self.fields), *(numbers[:, i, None] for i in self.numbers)], 1)


def _learned_pool(combiner: str, dim: int, key: jax.Array) -> Any:
    if combiner == "attention":
        return AttentionPool(dim, key=key)
    return Recurrent(dim, dim, combiner.removeprefix("bi"), key=key, bidirectional=combiner.startswith("bi"))
