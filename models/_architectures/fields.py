"""The input layer that the built-in models share: an embedding for each field, and the linear part."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._nn.embedding import Embedding
from .._nn.layers import matmul, pairwise_interactions
from .._nn.piecewise import PiecewiseLinear
from .._nn.pooling import COMBINERS, AttentionPool, pool
from .._nn.recurrent import CELLS, Recurrent
from .._nn.types import Array, Batch

POOLINGS = (*COMBINERS, *CELLS, *(f"bi{cell}" for cell in CELLS), "attention")
NUMBERS_BRANCH = 1 << 30  # folded into the key for the numbers; larger than any value folded in for a bag


@dataclass(frozen=True)
class Bag:
    """A field with several ids in each row, which are pooled into one vector.

    Args:
        name: The batch entry that holds the ids, as integers `(n, length)`, padded at the end with 0.
        combiner: How to pool. `sum`, `mean` and `sqrtn` are as for `pool`. `rnn`, `lstm` and `gru` take the last state
            of that layer, and `birnn`, `bilstm` and `bigru` add the last states of both directions. `attention` uses an
            `AttentionPool`.
        weights: The batch entry that holds a weight for each id, as float32 `(n, length)`.
        table: The `(name, rows, dim)` of a separate table for this bag. Bags that give the same one share it.
        candidate: For `attention`, the index of the field that the items are compared with.

    Raises:
        ValueError: If the combiner is unknown.

    Examples:
        >>> tags = models.Bag("tags", "sum", weights="tag_counts")  # reads batch["tags"] and batch["tag_counts"]
        >>> models.FieldSpec(rows=100, ids=2, bags=[tags]).fields
        3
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
    """Describes the batches that a built-in model takes, and how the model embeds them.

    A batch holds `ids`, integers `(n, ids)`, `numbers`, float32 `(n, numbers)`, and an entry for each bag. The fields
    are, in order, the columns of `ids`, the bags, the `projected` spans and the `piecewise` numbers. The ids of all
    fields index one table, so each field needs its own range of ids. Id 0 is padding.

    Args:
        rows: The number of rows in the table.
        ids: The number of columns in `batch["ids"]`.
        numbers: The number of columns in `batch["numbers"]`. They feed the linear part and the dense layers.
        bags: The fields with several ids in each row.
        dim: The width of each field's vector.
        scale: The standard deviation of the initial vectors.
        max_norm: The limit on the norm of a looked-up vector, as for `Embedding`.
        outputs: If given, a model returns `(n, outputs)` in place of `(n,)`.
        projected: Spans `(start, stop)` of the numbers. A learned matrix turns each span into a field.
        piecewise: Pairs `(index, pieces)`. Each turns one number into a field, with a learned vector for each of
            `pieces` equal parts of its range. The number must be from 0 to 1, or -1 if it is missing.

    Raises:
        ValueError: If `projected`, `piecewise` or `outputs` is out of range, or an attention bag has no valid
            candidate.

    Examples:
        >>> spec = models.FieldSpec(rows=100, ids=2, numbers=3, dim=8)
        >>> spec.fields, spec.width  # two vectors of 8, and three numbers
        (2, 19)
    """

    rows: int
    ids: int
    numbers: int = 0
    _: KW_ONLY
    bags: Sequence[Bag] = ()
    dim: int = 16
    scale: float = 0.01
    max_norm: float | None = None
    outputs: int | None = None
    projected: Sequence[tuple[int, int]] = ()
    piecewise: Sequence[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "bags", tuple(self.bags))
        object.__setattr__(self, "projected", tuple(map(tuple, self.projected)))
        object.__setattr__(self, "piecewise", tuple(map(tuple, self.piecewise)))
        if not all(0 <= start < stop <= self.numbers for start, stop in self.projected):
            raise ValueError(f"projected must hold spans of the {self.numbers} numbers, not {self.projected}.")
        if not all(0 <= index < self.numbers and pieces > 0 for index, pieces in self.piecewise):
            raise ValueError(
                f"piecewise must hold indices of the {self.numbers} numbers, and counts: {self.piecewise}."
            )
        if self.outputs is not None and self.outputs < 1:
            raise ValueError(f"outputs must be None or at least 1, not {self.outputs}.")
        tables = {bag.table for bag in self.bags if bag.table}
        if len({name for name, _, _ in tables}) < len(tables):
            raise ValueError(f"bags that share a table must give it the same rows and dim, and have {sorted(tables)}.")
        attending = {field: bag for field, bag in enumerate(self.bags, self.ids) if bag.combiner == "attention"}
        for bag in attending.values():
            if bag.candidate not in range(self.ids + len(self.bags)) or bag.candidate in attending:
                raise ValueError(
                    f"the bag {bag.name!r} needs a candidate: the index of a field of ids or a bag, that isn't "
                    f"pooled by attention itself. Got {bag.candidate}."
                )

    @property
    def fields(self) -> int:
        """The number of fields."""
        return self.ids + len(self.bags) + len(self.projected) + len(self.piecewise)

    @property
    def width(self) -> int:
        """The width of all fields' vectors and the numbers, concatenated."""
        return self.fields * self.dim + self.numbers


class Head(NamedTuple):
    """The shape of a model's last layers."""

    outputs: int | None

    @property
    def width(self) -> int:
        return self.outputs or 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's output."""
        return () if self.outputs is None else (self.outputs,)

    def shaped(self, x: jax.Array) -> jax.Array:
        """Reshape `(..., width)` to `(..., *shape)`."""
        return x[..., 0] if self.outputs is None else x


class BagTable(eqx.Module):
    """A bag's separate table, with its linear weights and its projection to the spec's `dim`."""

    embedding: Embedding | None
    linear: Embedding | None
    projection: jax.Array | None


class Fields(eqx.Module):
    """Holds a model's embedding tables and its linear part.

    A model turns `vectors` or `linear` off if it doesn't use them, and turns `pairs` on if it calls that method.
    """

    embedding: Embedding | None
    linear: Embedding | None
    linear_numbers: Array | None
    tables: dict[str, BagTable]
    pools: dict[str, AttentionPool | Recurrent]
    pair_weights: jax.Array | None
    projections: tuple[jax.Array, ...]
    piecewise: PiecewiseLinear | None
    spec: FieldSpec = eqx.field(static=True)

    def __init__(
        self, spec: FieldSpec, *, key: jax.Array, vectors: bool = True, linear: bool = True, pairs: bool = False
    ) -> None:
        self.spec = spec
        head = self.head

        def tables(rows: int, dim: int, inputs: list[str], key: jax.Array) -> list[Embedding | None]:
            """Build a table of vectors and one of linear weights, or None for one that the model doesn't use."""
            table = functools.partial(Embedding, rows, key=key, inputs=inputs, padding_id=0)
            return [
                table(dim, scale=spec.scale, max_norm=spec.max_norm) if vectors else None,
                table(head.width, scale=0.0) if linear else None,
            ]

        in_main_table = ["ids", *(bag.name for bag in spec.bags if not bag.table)]
        self.embedding, self.linear = tables(spec.rows, spec.dim, in_main_table, key)
        self.linear_numbers = jnp.zeros((spec.numbers, *head.shape), jnp.float32) if linear else None

        self.tables = {}
        for index, table in enumerate(dict.fromkeys(bag.table for bag in spec.bags if bag.table)):
            name, rows, dim = table
            table_key, projection_key = jax.random.split(jax.random.fold_in(key, index))
            bag_table, bag_linear = tables(rows, dim, [bag.name for bag in spec.bags if bag.table == table], table_key)
            projection = jax.nn.initializers.glorot_uniform()(projection_key, (dim, spec.dim), jnp.float32)
            self.tables[name] = BagTable(bag_table, bag_linear, projection if vectors else None)

        self.pools = {
            bag.name: _learned_pool(bag.combiner, spec.dim, jax.random.fold_in(key, len(spec.bags) + index))
            for index, bag in enumerate(spec.bags)
            if vectors and bag.combiner not in COMBINERS
        }
        self.pair_weights = None
        if pairs and spec.outputs:
            pairs_key = jax.random.fold_in(key, 2 * len(spec.bags))
            self.pair_weights = jax.random.normal(pairs_key, (spec.dim, spec.outputs), jnp.float32)

        pieces_key, *span_keys = jax.random.split(jax.random.fold_in(key, NUMBERS_BRANCH), 1 + len(spec.projected))
        self.projections = tuple(
            jax.random.normal(span_key, (stop - start, spec.dim), jnp.float32) * (spec.scale / (stop - start) ** 0.5)
            for span_key, (start, stop) in zip(span_keys, spec.projected, strict=True)
            if vectors
        )
        self.piecewise = None
        if vectors and spec.piecewise:
            self.piecewise = PiecewiseLinear([n for _, n in spec.piecewise], spec.dim, spec.scale, key=pieces_key)

    @property
    def head(self) -> Head:
        return Head(self.spec.outputs)

    def vectors(self, batch: Batch) -> jax.Array:
        """Embed every field, as `(n, fields, dim)`."""
        assert self.embedding is not None
        id_vectors = self.embedding(batch["ids"])
        bags = dict(enumerate(self.spec.bags, self.spec.ids))
        pooled: dict[int, jax.Array] = {}
        # Attention comes last, since its candidate may be another bag.
        for field, bag in sorted(bags.items(), key=lambda item: item[1].combiner == "attention"):
            items = self._embed_bag(bag, batch)
            mask = batch[bag.name] != 0
            learned_pool = self.pools.get(bag.name)
            if isinstance(learned_pool, AttentionPool):
                candidate = pooled[bag.candidate] if bag.candidate in pooled else id_vectors[:, bag.candidate]
                items = learned_pool(items, candidate, mask=mask)
            elif learned_pool is not None:
                _, last = learned_pool(items, mask.sum(axis=1))
                directions = jnp.split(last, last.shape[1] // self.spec.dim, axis=1)
                items = jnp.asarray(sum(directions))
            pooled[field] = items
        bag_vectors = [pooled[field][:, None] for field in bags]
        return jnp.concatenate([id_vectors, *bag_vectors, *self._embed_numbers(batch["numbers"])], axis=1)

    def _embed_numbers(self, numbers: Array) -> list[jax.Array]:
        """Embed the projected and the piecewise numbers. Each array in the result is `(n, some fields, dim)`."""
        numbers = jnp.asarray(numbers)
        spans = zip(self.spec.projected, self.projections, strict=True)
        fields = [matmul(numbers[:, start:stop], projection)[:, None] for (start, stop), projection in spans]
        if self.piecewise is not None:
            fields.append(self.piecewise(numbers[:, np.array([index for index, _ in self.spec.piecewise])]))
        return fields

    def wide(self, batch: Batch) -> jax.Array:
        """Compute the linear part, in the head's shape. A bag with learned pooling contributes its mean here."""
        assert self.linear is not None and self.linear_numbers is not None
        total = self.head.shaped(self.linear(batch["ids"])).sum(axis=1) + batch["numbers"] @ self.linear_numbers
        for bag in self.spec.bags:
            linear = self.tables[bag.table[0]].linear if bag.table else self.linear
            assert linear is not None
            combiner = bag.combiner if bag.combiner in COMBINERS else "mean"
            total += self.head.shaped(_pooled(linear(batch[bag.name]), combiner, bag, batch))
        return total

    def pairs(self, vectors: jax.Array) -> jax.Array:
        """Sum the dot products of all pairs of fields, in the head's shape. Each output has its own weights."""
        return pairwise_interactions(vectors, self.pair_weights)

    def _embed_bag(self, bag: Bag, batch: Batch) -> jax.Array:
        """Embed a bag: pooled to `(n, dim)` for sum, mean and sqrtn, and otherwise as `(n, length, dim)`."""
        separate = self.tables[bag.table[0]] if bag.table else None
        table = separate.embedding if separate else self.embedding
        assert table is not None
        items = table(batch[bag.name])
        if bag.combiner in COMBINERS:
            items = _pooled(items, bag.combiner, bag, batch)
        elif bag.weights:
            items = items * batch[bag.weights][..., None]
        return items if separate is None or separate.projection is None else items @ separate.projection


def _pooled(items: jax.Array, combiner: str, bag: Bag, batch: Batch) -> jax.Array:
    weights = batch[bag.weights] if bag.weights else None
    return pool(items, combiner, weights=weights, mask=batch[bag.name] != 0)


def concat_features(vectors: jax.Array, numbers: Array) -> jax.Array:
    """Concatenate vectors `(n, fields, dim)` and numbers `(n, numbers)` to `(n, fields * dim + numbers)`."""
    return jnp.concatenate([jax.lax.collapse(vectors, 1), numbers], axis=1)


@dataclass(frozen=True)
class Side:
    """A subset of a batch's inputs, such as those that describe the user.

    Args:
        fields: Indices of fields, in the order that `FieldSpec` gives them.
        numbers: Indices of columns of `batch["numbers"]`.

    Examples:
        >>> models.Side(fields=[1], numbers=[0, 2])  # the second column of ids, and two of the numbers
        Side(fields=(1,), numbers=(0, 2))
    """

    fields: Sequence[int] = ()
    numbers: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(self.fields))
        object.__setattr__(self, "numbers", tuple(self.numbers))

    def _width(self, spec: FieldSpec) -> int:
        if not (set(self.fields) <= set(range(spec.fields)) and set(self.numbers) <= set(range(spec.numbers))):
            raise ValueError(f"{self} doesn't fit batches with {spec.fields} fields and {spec.numbers} numbers.")
        return len(self.fields) * spec.dim + len(self.numbers)

    def _select(self, vectors: jax.Array, numbers: Array) -> jax.Array:
        """Select this side's vectors and numbers, and concatenate them to `(n, width)`."""
        # These are slices and not a gather, whose gradient would be a scatter.
        field_vectors = [jax.lax.collapse(vectors[:, part], 1) for part in _slices(self.fields)]
        return jnp.concatenate([*field_vectors, *(numbers[:, part] for part in _slices(self.numbers))], axis=1)


def _slices(indices: Sequence[int]) -> list[slice]:
    """Express the indices as the fewest slices that keep their order."""
    slices: list[slice] = []
    for index in indices:
        if slices and slices[-1].stop == index:
            slices[-1] = slice(slices[-1].start, index + 1)
        else:
            slices.append(slice(index, index + 1))
    return slices


def _learned_pool(combiner: str, dim: int, key: jax.Array) -> AttentionPool | Recurrent:
    if combiner == "attention":
        return AttentionPool(dim, key=key)
    return Recurrent(dim, dim, combiner.removeprefix("bi"), key=key, bidirectional=combiner.startswith("bi"))
