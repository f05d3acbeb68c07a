"""Read Arrow columns as the hash keys and numbers that features take as input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import lists as _lists
from .._arrow.categories import categories_of
from .._arrow.dictionary import DictionaryColumn, dictionary_encoded
from .._arrow.numbers import as_doubles_or_text
from .._arrow.ragged import offsets_of
from .._arrow.schema import REFUSED, is_list, ml_kind, plain
from .._base.errors import FeatureError
from ._kinds.base import Input


def check_fields(inputs: Iterable[Input], fields: Mapping[str, pa.Field]) -> None:
    """Raise `FeatureError` if a column's type doesn't suit its feature. This runs before any Spark job."""
    for input in inputs:
        field = fields[input.column]
        item_field = field.type.value_field if is_list(field.type) else field
        refused = (item_field.metadata or {}).get(REFUSED)
        if refused:
            raise FeatureError(f"column {input.column!r} has the type {refused.decode()}. Cast it first.")
        _check_type(input, field.type)


def _check_type(input: Input, type: pa.DataType) -> None:
    """Raise `FeatureError` if a column of this type can't feed the input. For a list, its items' type counts."""
    given = type = plain(type)
    if pa.types.is_null(type) or (input.form == "vector" and ml_kind(type) == "vector"):
        return
    if input.form == "vector" and not is_list(type):
        raise FeatureError(
            f"column {input.column!r} is {ml_kind(type) or given}, and its feature needs a vector. "
            "Give an array of numbers, or a vector of Spark ML."
        )
    if input.multi and is_list(type):
        type = plain(type.value_type)
    elif input.multi and not (input.delimiter and _lists.is_string(type)):
        raise FeatureError(
            f"column {input.column!r} is {given}, and must have several values a row. "
            "Give an array, or text and a delimiter."
        )
    types = pa.types
    number = types.is_integer(type) or types.is_floating(type) or types.is_decimal(type) or types.is_boolean(type)
    if input.part:
        is_suitable = types.is_date(type) or types.is_timestamp(type)
        expected = "a date or a timestamp. Cast it first"
    elif input.form == "key":
        is_suitable = number or _lists.is_bytes(type) or types.is_date(type)
        expected = "text, a number, a boolean or a date. Cast it or, for a time, choose a part"
    else:
        is_suitable = number or (input.form == "weight" and _lists.is_string(type))
        expected = "a number. Cast it first or, for a time, choose a part"
    if not is_suitable and not types.is_null(type):
        raise FeatureError(f"column {input.column!r} is {given}, and its feature needs {expected}.")


def read_input(input: Input, column: DictionaryColumn) -> DictionaryColumn:
    """Convert a column to int64 keys or float64 numbers, or lists of them. Vectors are left as they are.

    Each distinct value is hashed only once.
    """
    if input.form == "vector":
        vectors = _lists.decoded(column.values)
        _check_type(input, vectors.type)
        return DictionaryColumn(vectors, column.codes, column.keys)
    if column.keys is not None and input == Input(input.column, "key"):
        return DictionaryColumn(column.keys, column.codes)
    lengths, items = items_of(input, column.values)
    if input.form != "key":
        values = as_doubles_or_text(items)
    elif lengths is None and column.codes is not None:
        values = categories_of(items).keys()
    else:
        distinct = dictionary_encoded(items)
        keys = DictionaryColumn(categories_of(distinct.values).keys(), distinct.codes)
        if lengths is None:
            return keys
        values = keys.rows()
    return DictionaryColumn(values if lengths is None else _lists.nested(values, lengths), column.codes)


def items_of(input: Input, array: pa.Array) -> tuple[np.ndarray | None, pa.Array]:
    """Return each row's number of values (None if single-valued), and all values, not yet made keys or numbers."""
    array = _lists.decoded(array)
    if input.part and _lists.is_string(array.type):
        array = _parsed_times(input, array)
    _check_type(input, array.type)
    lengths = None
    if input.multi:
        lengths, array = _split_values(array, input.delimiter)
    if input.part and not pa.types.is_null(array.type):
        array = _part(array, input.part)
    return lengths, array


def _split_values(array: pa.Array, delimiter: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return each row's number of values and all values, from lists or from delimited text.

    Delimited values lose the spaces around them, and empty ones are dropped.
    """
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64), pa.nulls(0)
    if is_list(array.type):
        lengths, items = _lists.unnested(array)
        return lengths, _lists.decoded(items)
    lengths, items = _lists.unnested(pc.split_pattern(array.cast(pa.large_string()), delimiter))
    items = pc.ascii_trim(items, " ")
    is_nonempty = pc.binary_length(items).to_numpy() > 0
    return np.diff(offsets_of(is_nonempty)[offsets_of(lengths)]), items.filter(pa.array(is_nonempty))


def _part(times: pa.Array, part: str) -> pa.Array:
    """Extract a part of each time, in UTC if the time has a zone and otherwise by its wall clock."""
    times = times.cast(pa.timestamp(getattr(times.type, "unit", "s")))
    if part == "days":
        return pc.floor_temporal(times, unit="day").cast(pa.date32()).view(pa.int32())
    return {"hour": pc.hour, "weekday": pc.day_of_week, "day": pc.day, "month": pc.month, "year": pc.year}[part](times)


def _parsed_times(input: Input, text: pa.Array) -> pa.Array:
    """Parse ISO 8601 text, which is how times arrive in JSON records."""
    for type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return text.cast(pa.large_string()).cast(type)
        except pa.ArrowInvalid as error:
            problem = error
    raise FeatureError(f"column {input.column!r} must hold times, or ISO text such as 2024-03-01T12:00: {problem}")
