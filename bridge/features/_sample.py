"""A bounded sample of numbers that doesn't depend on partitioning. It is exact up to 100,000 distinct rows.

Equal rows have equal hashes, so the rows with the smallest hashes could all be the same. Instead, distinct rows are
counted and then drawn by their priority, count / hash. This is Duffield, Lund and Thorup's priority sampling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import bytes_of, unnested
from .._arrow.ragged import Ragged, concatenate, offsets_of
from .._base.hashing import hash_longs, hash_texts, seeds
from .._exchange.packed import group_pairs
from .._exchange.rows import pack_rows, unpack_rows
from ._counting import CountedItems, KeepRule, priorities
from ._inputs import read_input
from ._kinds.base import Input, Sample, numbers_of

SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class SampledNumbers:
    """The statistic that samples whole rows of numbers, and gives a `Sample` for each named group of inputs."""

    groups: Mapping[str, tuple[Input, ...]]

    @property
    def inputs(self) -> list[Input]:
        return sorted({input for group in self.groups.values() for input in group}, key=repr)

    @property
    def keep_rules(self) -> list[KeepRule]:
        return [KeepRule(max_items=SAMPLE_ROWS + 1, rank_by="priority")]

    def count(self, chunk: Mapping[str, DictionaryColumn]) -> list[CountedItems]:
        columns = [_finite(input, chunk[input.column]) for input in self.inputs]
        keys = seeds(columns[0].rows)
        for values, offsets in columns:
            one_per_row = hash_texts(8 * offsets[0], values.view(np.uint8)) if offsets else values
            keys = hash_longs(one_per_row, keys)
        order, starts = group_pairs(keys, np.zeros(len(keys), np.int8))
        firsts = order.take(starts)
        return [CountedItems(keys.take(firsts), np.diff(starts, append=len(keys)), _pack(columns).take(firsts))]

    def result(self, kept: Sequence[CountedItems]) -> dict[str, Sample]:
        (rows,) = kept
        weights = rows.counts.astype(np.float64)
        # If not all distinct rows fit, one extra row is kept. Its priority is the least weight of a sampled row.
        if len(weights) > SAMPLE_ROWS:
            weights = np.maximum(weights, priorities(rows.keys, rows.counts)[-1])
            weights[-1] = 0
        inputs = self.inputs
        columns = dict(zip(inputs, _unpack(rows.values, inputs), strict=True))
        by_group = {
            group: _sorted_sample([columns[input] for input in group], weights) for group in set(self.groups.values())
        }
        return {name: by_group[group] for name, group in self.groups.items()}


def _pack(columns: Sequence[Ragged]) -> pa.Array:
    """Serialize rows of doubles for the shuffle, as float32 if that loses nothing. A row starts with its item size."""
    with np.errstate(over="ignore"):
        narrowed = [column._replace(values=column.values.astype(np.float32)) for column in columns]
    pairs = zip(columns, narrowed, strict=True)
    if all(((wide.values == narrow.values) | np.isnan(wide.values)).all() for wide, narrow in pairs):
        columns = narrowed
    item_sizes = Ragged(np.full(columns[0].rows, columns[0].dtype.itemsize, np.int32))
    return pack_rows([item_sizes, *columns])


def _unpack(packed: pa.Array, inputs: Sequence[Input]) -> list[Ragged]:
    """Invert `_pack` for rows that may come from several calls of it."""
    edges, data = bytes_of(packed)
    item_sizes = data.view(np.int32)[edges[:-1] // 4]
    indices = []
    by_size = []
    for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
        indices.append(np.flatnonzero(item_sizes == dtype.itemsize))
        templates = [Ragged(np.zeros(0, dtype), (np.zeros(1),) if input.multi else ()) for input in inputs]
        _, *columns = unpack_rows(packed.take(indices[-1]), [Ragged(np.zeros(0, np.int32)), *templates])
        by_size.append([column._replace(values=column.values.astype(np.float64)) for column in columns])
    original_order = np.argsort(np.concatenate(indices), kind="stable")
    return [concatenate(halves).take(original_order) for halves in zip(*by_size, strict=True)]


def _sorted_sample(columns: Sequence[Ragged], row_weights: np.ndarray) -> Sample:
    """Pool the columns' values, each with the weight of its row, and sort them."""
    values = np.concatenate([column.values for column in columns])
    values_per_row = [np.diff(column.offsets[0]) if column.offsets else 1 for column in columns]
    weights = np.concatenate([np.repeat(row_weights, count) for count in values_per_row])
    used = np.flatnonzero(~np.isnan(values) & (weights > 0))
    order = used[np.argsort(values[used], kind="stable")]
    return Sample(values[order], weights[order])


def _finite(input: Input, column: DictionaryColumn) -> Ragged:
    """Read an input's numbers, with NaN for everything that isn't finite, and with 0.0 for -0.0."""
    numbers = read_input(input, column)
    array = numbers.values
    offsets: tuple[np.ndarray, ...] = ()
    if input.multi:
        lengths, array = unnested(array)
        offsets = (offsets_of(lengths),)
    values = numbers_of(array)
    finite = Ragged(np.where(np.isfinite(values), values + 0.0, np.nan), offsets)
    return finite if numbers.codes is None else finite.take(numbers.codes)
