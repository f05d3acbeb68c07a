"""Read Arrow columns by name from local data: records, dicts of columns, pandas frames or Arrow streams."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow.vectors import from_objects, holds_ml_vectors, is_ml_vector
from .._base.errors import FeatureError, suggestion
from .._sources.opening import open_source
from .._sources.source import ArrowStream

Record = Mapping[str, object]  # Maps each name to one row's value, or to a whole column.
LocalRows = ArrowStream | Record | Sequence[Record]

FEW_ROWS = 256  # For more rows than this, Arrow's calls cost less than Python's work on each cell.


def position_of(names: Sequence[str], column: str) -> int:
    if column not in names:
        raise FeatureError(f"the data has no column {column!r}, which a feature needs. {suggestion(column, names)}")
    if names.count(column) > 1:
        raise FeatureError(f"{names.count(column)} columns are called {column!r}. Rename or drop all but one.")
    return names.index(column)


def _value_of(source: Mapping[str, Any], column: str) -> Any:
    if column not in source:
        position_of(list(source), column)  # This raises the error.
    return source[column]


def is_record(source: object, columns: Sequence[str], multi: set[str]) -> bool:
    """Return whether `source` is a dict of one row's values, and not of columns. `multi` names the list columns."""
    if not isinstance(source, Mapping):
        return False
    # Single-valued columns come first, since they decide at once.
    for name in sorted(columns, key=multi.__contains__) if multi else columns:
        value = _value_of(source, name)
        if isinstance(value, str | int | float) or is_ml_vector(value):
            return True
        if name not in multi or not _is_sequence(value):
            return not _is_sequence(value)
        if isinstance(value, pa.Array | pa.ChunkedArray):
            if pa.types.is_nested(value.type) or pa.types.is_null(value.type):
                return False
        elif any(_is_sequence(item) for item in value):
            return False
    return True


def few_records(source: Any, columns: Sequence[str], multi: set[str]) -> Sequence[Record] | None:
    """Return the records if `source` is a few complete ones, or a dict of short lists, and otherwise None."""
    if is_record(source, columns, multi):
        source = [source]
    elif isinstance(source, Mapping) and all(type(source.get(name)) is list for name in columns):
        lengths = {len(source[name]) for name in columns}
        if len(lengths) == 1 and max(lengths) <= FEW_ROWS:
            source = [{name: source[name][row] for name in columns} for row in range(max(lengths))]
    if not isinstance(source, list | tuple) or not 0 < len(source) <= FEW_ROWS:
        return None
    needed = set(columns)
    return source if all(isinstance(record, dict) and record.keys() >= needed for record in source) else None


def column_batches(source: Any, columns: Sequence[str], multi: set[str]) -> Iterator[list[pa.Array]]:
    """Yield at least one batch, each as a list with an array for each of `columns`."""
    if is_record(source, columns, multi):
        source = [source]
    if isinstance(source, list | tuple):
        source = _columns_of_records(source, columns)
    if isinstance(source, Mapping):
        arrays = [array_of(name, _value_of(source, name)) for name in columns]
        if len(set(map(len, arrays))) > 1:
            raise FeatureError(f"the columns differ in length: {dict(zip(columns, map(len, arrays), strict=True))}.")
        yield arrays
        return
    opened = open_source(source, columns)
    paths = [(position_of(opened.schema.names, name),) for name in columns]
    yield [pa.nulls(0)] * len(columns)
    yield from (batch.columns for batch in opened.read(paths))


def _columns_of_records(records: Sequence[Any], columns: Sequence[str]) -> dict[str, list[Any]]:
    needed = set(columns)
    for record in records:
        if not isinstance(record, Mapping):
            raise TypeError(f"a list must hold records, as dicts, not {type(record).__name__}.")
        if not record.keys() >= needed:
            for name in columns:
                _value_of(record, name)
    return {name: [record[name] for record in records] for name in columns}


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _check_times_alike(name: str, values: Any) -> None:
    """Refuse mixed kinds of times. Arrow would give all the first one's type, and drop a time or guess a zone."""
    # NaT is unequal to itself.
    times = [value for value in values if isinstance(value, datetime.date) and value == value]
    kinds = {(isinstance(time, datetime.datetime), getattr(time, "tzinfo", None) is None) for time in times}
    if len(kinds) > 1:
        raise FeatureError(f"column {name!r} mixes dates, times with a zone and times without one. Give one kind.")


def array_of(name: str, values: Any) -> pa.Array:
    """Convert one column's values to an Arrow array. Raises `FeatureError` unless they are a list of one type."""
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, np.ndarray):
        if values.ndim == 2 and values.dtype.kind in "fiu" and values.shape[1]:
            return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        if values.ndim > 1 or values.dtype.kind in "UT":
            values = values.tolist()
    try:
        if not _is_sequence(values):
            raise TypeError("it is a single value, and other columns are lists")
        if holds_ml_vectors(values):
            return from_objects(values)
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise FeatureError(f"column {name!r} is not a list of values of one type: {error}.") from None
    holds_objects = str(getattr(values, "dtype", "object")) == "object"
    if holds_objects and pa.types.is_temporal(array.type):
        _check_times_alike(name, values)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
