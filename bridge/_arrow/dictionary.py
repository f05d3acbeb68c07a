"""Dictionary-encoded columns, which let each distinct value be processed once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from .views import BINARY_VIEW, STRING_VIEW

CHUNK_BYTES = 32 << 20
CHUNK_ROWS = 1 << 17


@dataclass(frozen=True)
class DictionaryColumn:
    """A column stored as `values` and, in `codes`, each row's index into them.

    Without `codes`, there is one value for each row. `keys`, if given, holds the 64-bit hash of each value.
    """

    values: pa.Array
    codes: np.ndarray | None = None
    keys: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def take(self, rows: np.ndarray) -> DictionaryColumn:
        return replace(self, codes=rows if self.codes is None else self.codes.take(rows))

    def sliced(self, rows: slice) -> DictionaryColumn:
        return DictionaryColumn(self.values[rows]) if self.codes is None else replace(self, codes=self.codes[rows])

    def by_row(self, of_values: np.ndarray) -> np.ndarray:
        """Expand an array with an entry for each value into one with an entry for each row."""
        return of_values if self.codes is None else of_values.take(self.codes)

    def rows(self) -> pa.Array:
        return self.values if self.codes is None else self.values.take(self.codes)

    def row_keys(self) -> np.ndarray:
        """Return each row's hash as int64, with 0 for a missing value."""
        assert self.keys is not None
        return self.by_row(self.keys.fill_null(0).to_numpy())

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Count the rows that hold each value or, given integer `weights`, sum those rows' weights."""
        codes = np.arange(len(self.values)) if self.codes is None else self.codes
        return np.bincount(codes, weights, len(self.values)).astype(np.int64, copy=False)


def dictionary_encoded(array: pa.Array) -> DictionaryColumn:
    """Dictionary-encode an array, with null as an ordinary value. Nested and null types are left unencoded."""
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        return DictionaryColumn(array)
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float64())
    if array.type.id in (STRING_VIEW, BINARY_VIEW):
        array = array.cast(pa.large_binary())
    encoded = array.dictionary_encode(null_encoding="encode")
    return DictionaryColumn(encoded.dictionary, encoded.indices.to_numpy())


def in_chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """Concatenate consecutive batches into chunks, and yield each chunk's columns.

    A larger chunk has a smaller share of distinct values, so dictionary encoding saves more work.
    """
    waiting: list[pa.RecordBatch] = []
    size = 0
    rows = 0
    for batch in batches:
        if batch.num_rows:
            waiting.append(batch)
            size += batch.get_total_buffer_size()
            rows += batch.num_rows
        if size >= CHUNK_BYTES or rows >= CHUNK_ROWS:
            yield _joined(waiting)
            waiting = []
            size = 0
            rows = 0
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.Array]:
    if len(batches) == 1:
        return list(batches[0].columns)
    return [pa.concat_arrays(list(parts)) for parts in zip(*(batch.columns for batch in batches), strict=True)]
