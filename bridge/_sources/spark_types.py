"""Translate Spark's types to Arrow's, and substitute stand-in types for those that Arrow can't carry."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyspark.sql import types as T

from .._arrow.schema import MONTHS, REFUSED, REFUSED_FIX, SHAPE
from .._base.spark import is_connect

if TYPE_CHECKING:
    from pyspark.sql import Column

SIMPLE = {
    T.NullType: pa.null(),
    T.BooleanType: pa.bool_(),
    T.ByteType: pa.int8(),
    T.ShortType: pa.int16(),
    T.IntegerType: pa.int32(),
    T.LongType: pa.int64(),
    T.FloatType: pa.float32(),
    T.DoubleType: pa.float64(),
    T.DateType: pa.date32(),
    T.TimestampType: pa.timestamp("us", "UTC"),
    T.TimestampNTZType: pa.timestamp("us"),
    T.DayTimeIntervalType: pa.duration("us"),
}

# These types are looked up by name, since older versions of pyspark lack the classes.
TENSOR_FORMS = {
    "TimeType": pa.field("", pa.time64("ns")),
    "YearMonthIntervalType": pa.field("", pa.int32(), metadata={MONTHS: b""}),
}
CASTS = {
    "CalendarIntervalType": "Take it apart with F.extract, or cast it to string",
    "GeometryType": "Turn it into bytes with F.st_asbinary",
    "GeographyType": "Turn it into bytes with F.st_asbinary",
}


def arrow_schema(schema: T.StructType, *, large: bool = False, tensor_forms: bool = True) -> pa.Schema:
    """Translate a Spark schema to Arrow. A type with no Arrow form becomes a null field that is marked as refused.

    With `large`, strings and binary values have 64-bit offsets. Without `tensor_forms`, variants, times of day and
    year-month intervals are refused too, because SQL can't treat them as the text and numbers that they arrive as.
    """
    translator = _Translator(large, tensor_forms)
    return pa.schema([translator.field(field.name, field.dataType, field.metadata) for field in schema])


@dataclass(frozen=True)
class _Translator:
    large: bool
    tensor_forms: bool

    def field(self, name: str, type: Any, metadata: Mapping[str, Any] | None = None) -> pa.Field:
        """Return the Arrow field in which a column of this Spark type arrives."""
        kind = type.__class__
        if kind in SIMPLE:
            return pa.field(name, SIMPLE[kind])
        if kind in (T.StringType, T.CharType, T.VarcharType):
            return pa.field(name, pa.large_string() if self.large else pa.string())
        if kind is T.BinaryType:
            shape = (metadata or {}).get(SHAPE.decode())
            stored = {SHAPE: json.dumps(shape)} if shape else None
            return pa.field(name, pa.large_binary() if self.large else pa.binary(), metadata=stored)
        if kind is T.DecimalType:
            return pa.field(name, pa.decimal128(type.precision, type.scale))
        if kind is T.ArrayType:
            return pa.field(name, pa.list_(self.field("element", type.elementType)))
        if kind is T.MapType:
            return self._map(name, type)
        if kind is T.StructType:
            return pa.field(name, pa.struct([self.field(field.name, field.dataType) for field in type]))
        if kind.__name__ in ("VectorUDT", "MatrixUDT"):
            return self.field(name, type.sqlType())
        if kind.__name__ == "VariantType" and self.tensor_forms:
            return self.field(name, T.StringType())
        if kind.__name__ in TENSOR_FORMS and self.tensor_forms:
            return TENSOR_FORMS[kind.__name__].with_name(name)
        if isinstance(type, T.UserDefinedType):
            return _refused(name, type, "Unwrap it with F.unwrap_udt")
        return _refused(name, type, CASTS.get(kind.__name__, "Cast it to string"))

    def _map(self, name: str, type: T.MapType) -> pa.Field:
        key = self.field("key", type.keyType)
        if key.type == pa.null():  # Arrow has no map with keys of the null type.
            return _refused(name, type, "Cast its keys")
        return pa.field(name, pa.map_(key.with_nullable(False), self.field("value", type.valueType)))


def _refused(name: str, type: T.DataType, fix: str) -> pa.Field:
    return pa.field(name, pa.null(), metadata={REFUSED: type.simpleString(), REFUSED_FIX: fix})


def needs_stand_in(type: T.DataType) -> bool:
    if isinstance(type, T.ArrayType):
        return needs_stand_in(type.elementType)
    if isinstance(type, T.MapType):
        return needs_stand_in(type.keyType) or needs_stand_in(type.valueType)
    if isinstance(type, T.StructType):
        return any(needs_stand_in(field.dataType) for field in type)
    return type.__class__.__name__ in ("VariantType", "YearMonthIntervalType")


def with_stand_ins(column: Column, type: T.DataType) -> Column:
    """Replace each variant in the column by its JSON text, and each year-month interval by its number of months."""
    if not needs_stand_in(type):
        return column
    # `pyspark.sql.functions` picks classic or Connect by a global setting, which is wrong in a process that has both
    # kinds of session.
    F = importlib.import_module("pyspark.sql.connect.functions" if is_connect(column) else "pyspark.sql.functions")
    if isinstance(type, T.ArrayType):
        return F.transform(column, lambda item: with_stand_ins(item, type.elementType))
    if isinstance(type, T.MapType):
        if needs_stand_in(type.keyType):
            column = F.transform_keys(column, lambda key, _: with_stand_ins(key, type.keyType))
        return F.transform_values(column, lambda _, value: with_stand_ins(value, type.valueType))
    if isinstance(type, T.StructType):
        # Spark picks a field by its name, and two may share one. A cast renames them by position.
        numbered = T.StructType([T.StructField(f"f{index}", field.dataType) for index, field in enumerate(type)])
        renamed = column.cast(numbered)
        fields = [with_stand_ins(renamed[field.name], field.dataType).alias(field.name) for field in numbered]
        return F.when(column.isNotNull(), F.struct(*fields))
    if isinstance(type, T.YearMonthIntervalType):
        return column.cast("interval month").cast("int")
    return F.to_json(column)
