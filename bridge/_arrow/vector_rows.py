"""Read arrays of numbers and Spark ML's dense or sparse vectors in one way. A null or empty row counts as missing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._base.hashing import mix
from .lists import decoded, unnested
from .ragged import concatenated_ranges, offsets_of
from .schema import is_list, ml_kind, plain
from .values import read_values, validity
from .vectors import dense_sizes, dense_vectors, sparse_vectors

BLOCK_VALUES = 1 << 14  # Small enough that the work on a block stays in the CPU cache.
HALF = np.uint64(32)


class Cells(NamedTuple):
    """The number of values that each row stores, and those values with their indices in their rows."""

    counts: np.ndarray
    indices: np.ndarray
    values: np.ndarray


def holds_vectors(type: pa.DataType) -> bool:
    """Return whether a job treats a column of this type as vectors."""
    return ml_kind(type) == "vector" or (is_list(type) and pa.types.is_floating(plain(type.value_type)))


def vector_sizes(array: pa.Array) -> np.ndarray:
    """Return each row's dense size, which is 0 for a missing row."""
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64)
    return dense_sizes(array) if ml_kind(array.type) else unnested(array)[0]


def dense_values(array: pa.Array) -> np.ndarray:
    """Return the dense values of all rows end to end, as float32 or float64, with NaN for a null."""
    if pa.types.is_null(array.type):
        return np.zeros(0)
    return _floats(unnested(dense_vectors(array) if ml_kind(array.type) else array)[1])


def cells_of(array: pa.Array) -> Cells:
    if not ml_kind(array.type):
        sizes = vector_sizes(array)
        return Cells(sizes, concatenated_ranges(0, sizes), dense_values(array))
    stored, indices, _ = sparse_vectors(array)
    counts, items = unnested(stored)
    return Cells(counts, indices, _floats(items))


def blocks_of(rows: int, size: int) -> Iterator[slice]:
    step = max(BLOCK_VALUES // size, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def vector_keys(array: pa.Array) -> pa.Array:
    """Hash each row to an int64 key, null if the row is missing. Equal numbers hash alike in any type or form."""
    sizes = vector_sizes(array)
    size = int(sizes.max(initial=0))
    sums = np.zeros(len(array), np.uint64)
    if is_list(array.type) and size and (sizes == size).all():
        rows = dense_values(array).reshape(-1, size)
        factors = _factors(np.arange(size))
        for block in blocks_of(len(rows), size):
            sums[block] = _terms(rows[block], factors).sum(axis=1)
    elif size:
        counts, indices, values = cells_of(array)
        cumulative = np.append(np.uint64(0), np.cumsum(_terms(values, _factors(indices))))
        sums = np.diff(cumulative[offsets_of(counts)])
    return pa.array(mix(sums + sizes.astype(np.uint64)).view(np.int64), mask=sizes == 0)


def _factors(indices: np.ndarray) -> np.ndarray:
    return mix(indices.astype(np.uint64) + np.uint64(1)) | np.uint64(1)


def _terms(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Hash each value with its index's factor. A zero hashes to 0, so sparse and dense rows have equal sums."""
    doubles = np.add(values, 0.0, dtype=np.float64)  # Adding zero turns -0.0 into 0.0.
    if np.isnan(doubles.max(initial=0)):
        doubles[np.isnan(doubles)] = np.nan  # Give all NaNs the same bits.
    bits = doubles.view(np.uint64)
    bits ^= bits >> HALF
    bits *= factors
    bits ^= bits >> HALF
    return bits


def _floats(items: pa.Array) -> np.ndarray:
    items = decoded(items)
    if pa.types.is_null(items.type):
        return np.full(len(items), np.nan)
    if items.type in (pa.float32(), pa.float64()):
        return items.to_numpy(zero_copy_only=False)
    valid = validity(items)
    values = read_values(items, valid, np.dtype(np.float64), True, "")
    return values if valid is None else np.where(valid, values, np.nan)
