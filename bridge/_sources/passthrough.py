"""Pass columns through a Python worker unchanged. Types that Arrow can't carry are cast to another type and back."""

from __future__ import annotations

from pyspark.sql import Column
from pyspark.sql import types as T

STAND_INS = {"YearMonthIntervalType": T.IntegerType(), "CalendarIntervalType": T.StringType()}


def encode_passthrough(column: Column, field: T.StructField) -> Column:
    type = passthrough_type(field.dataType)
    return column if type == field.dataType else column.cast(type)


def decode_passthrough(column: Column, field: T.StructField, name: str) -> Column:
    """Undo `encode_passthrough`: restore the field's type and metadata, and call the column `name`."""
    if passthrough_type(field.dataType) != field.dataType:
        column = column.cast(field.dataType)
    return column.alias(name, metadata=field.metadata)


def passthrough_type(type: T.DataType) -> T.DataType:
    """Return the type in which values of `type` cross Arrow. Casting to it and back changes no value."""
    if isinstance(type, T.ArrayType):
        return T.ArrayType(passthrough_type(type.elementType), type.containsNull)
    if isinstance(type, T.MapType):
        return T.MapType(passthrough_type(type.keyType), passthrough_type(type.valueType), type.valueContainsNull)
    if isinstance(type, T.StructType):
        has_duplicate_names = len(set(type.names)) < len(type.names)
        names = [f"f{index}" for index in range(len(type))] if has_duplicate_names else type.names
        fields = zip(names, type.fields, strict=True)
        return T.StructType(
            [T.StructField(name, passthrough_type(f.dataType), f.nullable, f.metadata) for name, f in fields]
        )
    return STAND_INS.get(type.__class__.__name__, type)
