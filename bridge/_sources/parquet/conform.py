"""Give a column that pyarrow has read the names, the fields and the types that it has in Spark."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from ..._arrow.lists import is_bytes
from ..._base.errors import Declined
from .columns import Bounds, Match


def conformed_column(batch: pa.RecordBatch, field: pa.Field, match: Match | None) -> pa.Array:
    """Return a column in Spark's type, or nulls if the file lacks it. Raises if its values are out of bounds."""
    if match is None:
        return pa.nulls(batch.num_rows, field.type)
    return _conformed(batch.column(match.name), field.type, match, field.name)


def _conformed(array: pa.Array, type: pa.DataType, match: Match, column: str) -> pa.Array:
    if match.leaf:
        if array.type != type:
            array = array.view(type) if is_bytes(type) else array.cast(type)
        if match.leaf.bounds:
            _check_bounds(array, match.leaf.bounds, column)
        return array
    if pa.types.is_struct(type):
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(_fields(array, list(type), match, column), fields=list(type), mask=mask)
    if pa.types.is_map(type):
        fields = [type.key_field, type.item_field]
        items = pa.StructArray.from_arrays(_fields(array.values, fields, match, column), fields=fields)
    else:
        (item,) = match.children
        assert item is not None
        items = _conformed(array.values, type.value_type, item, column)
    return pa.Array.from_buffers(type, len(array), array.buffers()[:2], array.null_count, array.offset, [items])


def _fields(struct: pa.Array, fields: list[pa.Field], match: Match, column: str) -> list[pa.Array]:
    arrays = []
    for field, inner in zip(fields, match.children, strict=True):
        if inner is None:
            arrays.append(pa.nulls(len(struct), field.type))
        else:
            arrays.append(_conformed(struct.field(inner.name), field.type, inner, column))
    return arrays


def _check_bounds(array: pa.Array, bounds: Bounds, column: str) -> None:
    if pa.types.is_decimal(array.type):
        array.validate(full=True)
        return
    lowest, highest = bounds
    extent = pc.min_max(array)
    if not extent["min"].is_valid:
        return
    if extent["min"].value < lowest or (highest is not None and extent["max"].value > highest):
        raise Declined(f"has a date or a time in {column!r} that Spark may read by another calendar")
