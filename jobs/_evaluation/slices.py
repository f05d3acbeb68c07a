"""Split rows by their value of the column `by`, and put the slices' metrics into one table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._arrow.dictionary import dictionary_encoded
from tensorspan.bridge._arrow.lists import decoded

from .._artifacts.run import flat_scores
from .._assembly.metrics.metric import Scores
from .._base.errors import JobError
from .._io.table import Table


def local_slices(by: str, column: pa.Array) -> tuple[pa.Array, list[np.ndarray]]:
    """Return a column's distinct values, sorted, and the indices of the rows that have each."""
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else decoded(column)
    _check_type(by, plain.type)
    distinct = dictionary_encoded(plain)
    if distinct.codes is None:
        return pa.nulls(1), [np.arange(len(column))]
    indices = indices_by_key(distinct.codes)
    values = distinct.values.take([distinct.codes[rows[0]] for rows in indices])
    order = pc.sort_indices(values).to_numpy()
    return values.take(order), [indices[index] for index in order]


def slice_sql(table: Table, by: str | None) -> str:
    """Return SQL for the value that names a row's slice. Without `by`, all rows are in one."""
    if by is None:
        return "0"
    column = table.column(by, "to group by")
    _check_type(by, table.arrow_types[by])
    return column


def indices_by_key(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    return np.split(order, 1 + np.flatnonzero(sorted_keys[1:] != sorted_keys[:-1]))


def slices_table(by: str, values: pa.Array | pa.ChunkedArray, scores: Sequence[Scores]) -> pa.Table:
    return pa.Table.from_pylist([flat_scores(of_slice) for of_slice in scores]).add_column(0, by, values)


def _check_type(by: str, type: pa.DataType) -> None:
    if pa.types.is_nested(type):
        raise JobError(f"by needs a column of single values, and {by!r} is {type}. Derive one from it.")
