"""Keys and numbers from Arrow columns, with no JVM. `_spark_inputs` does the same in Spark."""

from __future__ import annotations

import datetime
import decimal
import math
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from .._arrow import lists as _lists
from .._arrow.ragged import offsets_of
from .._arrow.schema import is_list, plain
from .._arrow.values import read_values, validity
from .._base.errors import FeatureError
from ._kinds.base import Input

SEED = 42  # Spark's


def category_of(value: object) -> bytes | float | None:
    """A value's canonical text, or the double that stands for a fraction, or None if it is missing."""
    if isinstance(value, str):
        return value.encode()
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, int) or (isinstance(value, decimal.Decimal) and value == value.to_integral_value()):
        return b"%d" % value
    if isinstance(value, float | decimal.Decimal):
        number = float(value)
        whole = isinstance(value, float) and number.is_integer() and abs(number) < 2**63
        return b"%d" % number if whole else None if math.isnan(number) else number
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return value.isoformat().encode()
    raise FeatureError(f"{value!r} can't be a category. Use text, numbers, booleans or dates.")


def key_of(category: bytes | float) -> int:
    """An unsigned key. A fraction is hashed as its eight bytes, since Java and Python print it differently."""
    return xxhash.xxh64_intdigest(struct.pack("<d", category) if isinstance(category, float) else category, SEED)


def check_type(input: Input, type: pa.DataType) -> None:
    """Refuse a column that can't give this input. Both engines ask here, so that they refuse alike."""
    given = type = plain(type)
    if pa.types.is_null(type):
        return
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
        fitting = types.is_date(type) or types.is_timestamp(type)
        wanted = "a date or a timestamp. Cast it first"
    elif input.want == "key":
        fitting = number or _lists.is_bytes(type) or types.is_date(type)
        wanted = "text, a number, a boolean or a date. Cast it or, for a time, choose a part"
    else:
        fitting = number or (input.want == "weight" and _lists.is_string(type))
        wanted = "a number. Cast it first or, for a time, choose a part"
    if not fitting and not types.is_null(type):
        raise FeatureError(f"column {input.column!r} is {given}, and its feature needs {wanted}.")


def read_input(input: Input, array: pa.Array) -> pa.Array:
    array = _lists.decoded(array)
    if input.part and _lists.is_string(array.type):
        array = _parsed_times(input, array)
    check_type(input, array.type)
    if not input.multi:
        return _flat(input, array)
    if pa.types.is_null(array.type):
        lengths = np.zeros(len(array), np.int64)
        items = pa.nulls(0)
    elif is_list(array.type):
        lengths, items = _lists.unnested(array)
    else:
        lengths, items = _lists.unnested(pc.split_pattern(array.cast(pa.large_string()), input.delimiter))
        items = pc.utf8_trim(items, " ")
        used = pc.binary_length(items).to_numpy() > 0
        lengths = np.diff(offsets_of(used)[offsets_of(lengths)])
        items = items.filter(used)
    return _lists.nested(_flat(input, _lists.decoded(items)), lengths)


def _flat(input: Input, array: pa.Array) -> pa.Array:
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), pa.int64() if input.want == "key" else pa.float64())
    if input.part:
        array = _part(array, input.part)
    if input.want == "key":
        return _keys(array)
    if _lists.is_bytes(array.type):
        return array.cast(pa.large_string())
    valid = validity(array)
    return pa.array(read_values(array, valid, np.dtype(np.float64), True, ""), mask=None if valid is None else ~valid)


def _keys(array: pa.Array) -> pa.Array:
    """Each distinct value is hashed once."""
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float64())
    encoded = (array.cast(pa.large_binary()) if _lists.is_bytes(array.type) else array).dictionary_encode()
    categories = [category_of(value) for value in encoded.dictionary.to_pylist()]
    keys = pa.array([None if category is None else key_of(category) for category in categories], pa.uint64())
    return keys.view(pa.int64()).take(encoded.indices)


def _part(times: pa.Array, part: str) -> pa.Array:
    """In UTC, or by the wall clock for a time without a zone."""
    times = times.cast(pa.timestamp(getattr(times.type, "unit", "s")))
    if part == "days":
        return pc.floor_temporal(times, unit="day").cast(pa.date32()).view(pa.int32())
    return {"hour": pc.hour, "weekday": pc.day_of_week, "day": pc.day, "month": pc.month, "year": pc.year}[part](times)


def _parsed_times(input: Input, text: pa.Array) -> pa.Array:
    """Records that came as JSON have their times as ISO text."""
    for type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return text.cast(pa.large_string()).cast(type)
        except pa.ArrowInvalid as error:
            problem = error
    raise FeatureError(f"column {input.column!r} must hold times, or ISO text such as 2024-03-01T12:00: {problem}")
