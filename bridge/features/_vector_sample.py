"""Find a column's most common vector size, and sample its vectors. Neither result depends on partitioning.

The sample holds the distinct vectors with the lowest hash keys, as many as fit. In any chunk that contains such a
vector, it is also among that chunk's lowest, so the counts are exact.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import binary_of, bytes_of
from .._arrow.ragged import offsets_of
from .._base.errors import ElementError, FeatureError
from .._exchange.packed import PackedRows
from ._counting import KeepRule, entries
from ._inputs import read_input
from ._kinds.base import Input, VectorSample
from ._kinds.vector import MAX_DENSE_SIZE
from ._kinds.vector_rows import dense_values, vector_keys, vector_sizes

VALUE_BYTES = 8
SAMPLE_BYTES = VALUE_BYTES << 20
KEEPS = (KeepRule(most=1), KeepRule(merit="key", most_bytes=SAMPLE_BYTES))  # For the sizes, and for the vectors.


def vector_entries(slot: int, input: Input, column: DictionaryColumn, buckets: int) -> list[PackedRows]:
    """Return a chunk's entries for two slots: its vector sizes for `slot`, and its sampled vectors for the next."""
    try:
        return _entries(slot, read_input(input, column), buckets)
    except ElementError as fault:
        raise FeatureError(f"column {input.column!r} {fault.problem}. {fault.fix}") from None


def _entries(slot: int, column: DictionaryColumn, buckets: int) -> list[PackedRows]:
    all_sizes = vector_sizes(column.values)
    rows = column.by_row(np.arange(len(all_sizes)))
    rows = rows[all_sizes[rows] > 0]
    sizes, counts = np.unique(all_sizes[rows], return_counts=True)
    size_entries = entries(
        slot, sizes.astype(np.uint64), counts, pa.array([b""] * len(sizes), pa.large_binary()), buckets
    )

    rows = rows[all_sizes[rows] <= MAX_DENSE_SIZE]
    all_keys = vector_keys(column.values) if column.keys is None else column.keys
    keys, first, counts = np.unique(all_keys.fill_null(0).to_numpy()[rows], return_index=True, return_counts=True)
    offsets = offsets_of(all_sizes[rows[first]] * VALUE_BYTES)
    kept = int(np.searchsorted(offsets, SAMPLE_BYTES, "right")) - 1
    values = dense_values(column.values.take(rows[first[:kept]])).astype(np.float64) + 0.0
    tails = binary_of(offsets[: kept + 1], values)
    return [size_entries, entries(slot + 1, keys[:kept].view(np.uint64), counts[:kept], tails, buckets)]


def vector_sample(input: Input, sizes: PackedRows, vectors: PackedRows) -> VectorSample:
    size = int(sizes.rows["key"][0]) if len(sizes) else 0
    same_size = vectors.take(np.flatnonzero(np.diff(bytes_of(vectors.tails)[0]) == size * VALUE_BYTES))
    rows = bytes_of(same_size.tails)[1].view(np.float64).reshape(len(same_size), size)
    return VectorSample(input.column, size, rows, same_size.rows["count"].astype(np.float64))
