"""Convert Spark ML's vectors and matrices to Arrow lists of doubles. A column may mix sparse and dense ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from .._base.errors import ElementError
from .lists import child, nested, unnested
from .ragged import concatenated_ranges, offsets_of, row_of
from .schema import VECTOR
from .values import validity

# The values of the struct's field `type`.
SPARSE = 0
DENSE = 1

VECTOR_TYPE = pa.struct(zip(VECTOR, [pa.int8(), pa.int32(), pa.list_(pa.int32()), pa.list_(pa.float64())], strict=True))


def dense_sizes(array: pa.Array) -> np.ndarray:
    """Return the number of values that each vector or matrix has in dense form."""
    if array.type[1].name == "numRows":
        return _int_field(array, 1) * _int_field(array, 2)
    return np.where(_is_sparse(array), _int_field(array, 1), unnested(child(array, 3))[0])


def sparse_vectors(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the vectors' stored values as lists, the flat int32 indices of those values, and each vector's size."""
    stored = child(array, 3)
    sparse = _is_sparse(array)
    sizes = dense_sizes(array)
    counts = unnested(stored)[0]
    indices = concatenated_ranges(0, counts)
    indices[np.repeat(sparse, counts)] = _indices(child(array, 2), sparse, counts, sizes)
    return stored, indices.astype(np.int32), sizes


def dense_vectors(array: pa.Array) -> pa.Array:
    if not _is_sparse(array).any():
        return child(array, 3)
    stored, indices, sizes = sparse_vectors(array)
    return nested(_scattered(stored, indices, sizes), sizes, validity(array))


def dense_matrices(array: pa.Array) -> pa.Array:
    """Return each matrix as a list of dense rows. Spark stores a matrix by column, or by row if `isTransposed`."""
    rows = _int_field(array, 1)
    columns = _int_field(array, 2)
    by_row = _int_field(array, 6) == 1
    stored = child(array, 5)
    sparse = _is_sparse(array)
    counts = unnested(stored)[0]
    line_length = np.where(by_row, columns, rows)  # The length of one stored column, or row.
    major, minor = np.divmod(concatenated_ranges(0, counts), np.repeat(np.maximum(line_length, 1), counts))

    in_sparse = np.repeat(sparse, counts)
    pointer_counts, pointers = unnested(child(array, 3).filter(pa.array(sparse)))
    lines = concatenated_ranges(0, pointer_counts)
    entries = np.where(lines > 0, np.diff(pointers.to_numpy(), prepend=0), 0)
    major[in_sparse] = np.repeat(lines - 1, entries)
    minor[in_sparse] = _indices(child(array, 4), sparse, counts, line_length)

    width = np.repeat(columns, counts)
    positions = np.where(np.repeat(by_row, counts), major * width + minor, minor * width + major)
    values = _scattered(stored, positions, rows * columns)
    return nested(nested(values, np.repeat(columns, rows)), rows, validity(array))


def _int_field(array: pa.Array, field: int) -> np.ndarray:
    return child(array, field).cast(pa.int64()).fill_null(0).to_numpy()


def _is_sparse(array: pa.Array) -> np.ndarray:
    return child(array, 0).fill_null(DENSE).to_numpy() == SPARSE


def _indices(lists: pa.Array, sparse: np.ndarray, counts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the sparse rows' flat indices. Raise `ElementError` for a bad one, which could land in another row."""
    lengths, flat = unnested(lists.filter(pa.array(sparse)))
    indices = flat.fill_null(-1).to_numpy()
    rows = np.flatnonzero(sparse)
    fix = "Rebuild or filter that value."
    unequal = lengths != counts[rows]
    if unequal.any():
        raise ElementError(rows[unequal.argmax()], "has unequal numbers of sparse indices and values", fix)
    outside = (indices < 0) | (indices >= np.repeat(limits[rows], lengths))
    if outside.any():
        item = int(outside.argmax())
        row = rows[row_of(item, [offsets_of(lengths)])]
        raise ElementError(row, f"has the sparse index {indices[item]} for a size of {limits[row]}", fix)
    return indices


def _scattered(stored: pa.Array, positions: np.ndarray, sizes: np.ndarray) -> pa.Array:
    """Scatter each row's stored values to `positions` in a row of zeros, and return all rows end to end."""
    counts, values = unnested(stored)
    offsets = offsets_of(sizes)
    dense = np.zeros(offsets[-1])
    dense[np.repeat(offsets[:-1], counts) + positions] = values.to_numpy(zero_copy_only=False)
    return pa.array(dense)


def is_ml_vector(value: object) -> bool:
    return type(value).__name__ in ("DenseVector", "SparseVector") and hasattr(value, "toArray")


def from_objects(values: Iterable[Any]) -> pa.Array:
    """Convert Spark ML vector objects, as `collect` and `toPandas` return them, to their Arrow struct."""
    return pa.array(list(map(_as_struct, values)), VECTOR_TYPE)


def _as_struct(value: Any) -> tuple[Any, ...] | None:
    if hasattr(value, "indices"):
        return SPARSE, value.size, value.indices, value.values
    if is_ml_vector(value):
        return DENSE, None, None, value.toArray()
    return None if _is_missing(value) else (DENSE, None, None, value)


def holds_ml_vectors(values: Iterable[object]) -> bool:
    """Return whether the first value that isn't missing is a Spark ML vector."""
    return is_ml_vector(next((value for value in values if not _is_missing(value)), None))


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and np.isnan(value))
