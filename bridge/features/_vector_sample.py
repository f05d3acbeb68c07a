"""Find a column's most common vector size, and sample its vectors. Neither result depends on partitioning.

The sample holds the distinct vectors with the lowest hash keys, as many as fit. In any chunk that contains such a
vector, it is also among that chunk's lowest, so the counts are exact.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import binary_of, bytes_of
from .._arrow.ragged import offsets_of
from .._arrow.vector_rows import dense_values, vector_keys, vector_sizes
from .._base.errors import ElementError, FeatureError
from ._counting import CountedItems, KeepRule, keys_only
from ._inputs import read_input
from ._kinds.base import Input, VectorSample
from ._kinds.vector import MAX_DENSE_SIZE

VALUE_BYTES = 8
SAMPLE_BYTES = VALUE_BYTES << 20


@dataclass(frozen=True)
class SampledVectors:
    """The statistic that gives a `VectorSample`. It has one slot for the vectors' sizes, and one for the vectors."""

    input: Input

    @property
    def inputs(self) -> list[Input]:
        return [self.input]

    @property
    def keep_rules(self) -> list[KeepRule]:
        return [KeepRule(max_items=1), KeepRule(rank_by="key", max_bytes=SAMPLE_BYTES)]

    def count(self, chunk: Mapping[str, DictionaryColumn]) -> list[CountedItems]:
        try:
            return _count_sizes_and_vectors(read_input(self.input, chunk[self.input.column]))
        except ElementError as error:
            raise FeatureError(f"column {self.input.column!r} {error.problem}. {error.fix}") from None

    def result(self, kept: Sequence[CountedItems]) -> VectorSample:
        sizes, vectors = kept
        size = int(sizes.keys[0]) if len(sizes.keys) else 0
        of_that_size = np.flatnonzero(np.diff(bytes_of(vectors.values)[0]) == size * VALUE_BYTES)
        _, data = bytes_of(vectors.values.take(of_that_size))
        rows = data.view(np.float64).reshape(len(of_that_size), size)
        return VectorSample(self.input.column, size, rows, vectors.counts[of_that_size].astype(np.float64))


def _count_sizes_and_vectors(column: DictionaryColumn) -> list[CountedItems]:
    all_sizes = vector_sizes(column.values)
    rows = column.by_row(np.arange(len(all_sizes)))
    rows = rows[all_sizes[rows] > 0]
    sizes, size_counts = np.unique(all_sizes[rows], return_counts=True)

    rows = rows[all_sizes[rows] <= MAX_DENSE_SIZE]
    all_keys = vector_keys(column.values) if column.keys is None else column.keys
    keys, first, counts = np.unique(all_keys.fill_null(0).to_numpy()[rows], return_index=True, return_counts=True)
    offsets = offsets_of(all_sizes[rows[first]] * VALUE_BYTES)
    kept = int(np.searchsorted(offsets, SAMPLE_BYTES, "right")) - 1
    values = dense_values(column.values.take(rows[first[:kept]])).astype(np.float64) + 0.0
    vectors = CountedItems(keys[:kept].view(np.uint64), counts[:kept], binary_of(offsets[: kept + 1], values))
    return [keys_only(sizes.astype(np.uint64), size_counts), vectors]
