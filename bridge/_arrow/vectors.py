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
        return _int_field(array, "numRows") * _int_field(array, "numCols")
    return np.where(_is_sparse(array), _int_field(array, "size"), unnested(_field(array, "values"))[0])


def sparse_vectors(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the vectors' stored values as lists, the flat int32 indices of those values, and each vector's size."""
    stored = _field(array, "values")
    sparse = _is_sparse(array)
    sizes = dense_sizes(array)
    counts = unnested(stored)[0]
    indices = concatenated_ranges(0, counts)
    indices[np.repeat(sparse, counts)] = _indices(_field(array, "indices"), sparse, counts, sizes)
    return stored, indices.astype(np.int32), sizes


def dense_vectors(array: pa.Array) -> pa.Array:
    if not _is_sparse(array).any():
        return _field(array, "values")
    stored, indices, sizes = sparse_vectors(array)
    return nested(_scattered(stored, indices, sizes), sizes, validity(array))


def dense_matrices(array: pa.Array) -> pa.Array:
    """Return each matrix as a list of dense rows.

    Spark stores a matrix line by line, where a line is a column or, if `isTransposed`, a row.
    """
    rows = _int_field(array, "numRows")
    columns = _int_field(array, "numCols")
    is_by_row = _int_field(array, "isTransposed") == 1
    stored = _field(array, "values")
    counts = unnested(stored)[0]
    line, within_line = _places_of_values(array, counts, line_length=np.where(is_by_row, columns, rows))

    row, column = np.where(np.repeat(is_by_row, counts), (line, within_line), (within_line, line))
    values = _scattered(stored, row * np.repeat(columns, counts) + column, rows * columns)
    return nested(nested(values, np.repeat(columns, rows)), rows, validity(array))


def _places_of_values(array: pa.Array, counts: np.ndarray, line_length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the line of every stored value, and its index within that line. Each matrix stores `counts` values."""
    # A dense matrix stores all values in order.
    line, within_line = np.divmod(concatenated_ranges(0, counts), np.repeat(np.maximum(line_length, 1), counts))

    # A sparse matrix is in the CSC format: pointer i + 1 minus pointer i is the number of values in line i.
    sparse = _is_sparse(array)
    pointer_counts, pointers = unnested(_field(array, "colPtrs").filter(pa.array(sparse)))
    pointer_indices = concatenated_ranges(0, pointer_counts)
    values_in_line = np.where(pointer_indices > 0, np.diff(pointers.to_numpy(), prepend=0), 0)
    is_of_sparse = np.repeat(sparse, counts)
    line[is_of_sparse] = np.repeat(pointer_indices - 1, values_in_line)
    within_line[is_of_sparse] = _indices(_field(array, "rowIndices"), sparse, counts, line_length)
    return line, within_line


def _field(array: pa.Array, name: str) -> pa.Array:
    return child(array, array.type.get_field_index(name))


def _int_field(array: pa.Array, name: str) -> np.ndarray:
    return _field(array, name).cast(pa.int64()).fill_null(0).to_numpy()


def _is_sparse(array: pa.Array) -> np.ndarray:
    return _field(array, "type").fill_null(DENSE).to_numpy() == SPARSE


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
