"""A Spark DataFrame as a source: its schema in Arrow's terms, and only the columns that a plan reads."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T

from .._arrow.schema import REFUSED, REFUSED_FIX, SHAPE, field_at
from .._base.errors import ConversionError
from .source import Batches, Paths
from .spark_stream import LARGE_TYPES, arrow_batches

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

CASTS = {
    "YearMonthIntervalType": "Cast it to a number of months with .cast('interval month').cast('int')",
    "CalendarIntervalType": "Take it apart with F.extract, or cast it to string",
    "TimeType": "Turn it into seconds with F.hour, F.minute and F.second, or cast it to string",
    "VariantType": "Take typed values out with F.variant_get, or cast it to string",
    "GeometryType": "Turn it into bytes with F.st_asbinary",
    "GeographyType": "Turn it into bytes with F.st_asbinary",
}


class SparkSource:
    def __init__(self, frame: Any) -> None:
        if frame.isStreaming:
            raise ConversionError("a streaming DataFrame has no end. Convert each micro-batch, in foreachBatch.")
        self._frame = frame
        large = frame.sparkSession.conf.get(LARGE_TYPES).lower() == "true"
        self.schema = pa.schema([_field(f.name, f.dataType, large, f.metadata) for f in frame.schema])

    def select(self, paths: Paths) -> Any:
        """A DataFrame with a column `c<i>` for each path. Going by position keeps users' names out of SQL."""
        renamed = self._frame.toDF(*(f"c{index}" for index in range(len(self.schema))))
        if list(paths) == [(index,) for index in range(len(self.schema))]:
            return renamed
        if all(len(path) == 1 for path in paths):
            return renamed.selectExpr(*(f"c{path[0]} AS c{index}" for index, path in enumerate(paths)))
        columns = []
        for index, path in enumerate(paths):
            column = renamed[f"c{path[0]}"]
            for depth in range(2, len(path) + 1):
                column = column.getField(field_at(self.schema, path[:depth]).name)
            columns.append(column.alias(f"c{index}"))
        return renamed.select(*columns)

    def read(self, paths: Paths) -> Batches:
        return arrow_batches(self.select(paths), pa.schema([field_at(self.schema, path) for path in paths]))


def _field(name: str, type: Any, large: bool, metadata: Any = None) -> pa.Field:
    kind = type.__class__
    if kind in SIMPLE:
        return pa.field(name, SIMPLE[kind])
    if kind in (T.StringType, T.CharType, T.VarcharType):
        return pa.field(name, pa.large_string() if large else pa.string())
    if kind is T.BinaryType:
        shape = (metadata or {}).get(SHAPE.decode())
        stored = {SHAPE: json.dumps(shape)} if shape else None
        return pa.field(name, pa.large_binary() if large else pa.binary(), metadata=stored)
    if kind is T.DecimalType:
        return pa.field(name, pa.decimal128(type.precision, type.scale))
    if kind is T.ArrayType:
        return pa.field(name, pa.list_(_field("element", type.elementType, large)))
    if kind is T.MapType:
        key = _field("key", type.keyType, large)
        if key.type == pa.null():  # Arrow has no such map
            return pa.field(name, pa.null(), metadata={REFUSED: type.simpleString(), REFUSED_FIX: "Cast its keys"})
        return pa.field(name, pa.map_(key.with_nullable(False), _field("value", type.valueType, large)))
    if kind is T.StructType:
        return pa.field(name, pa.struct([_field(f.name, f.dataType, large) for f in type]))
    if kind.__name__ in ("VectorUDT", "MatrixUDT"):
        return _field(name, type.sqlType(), large)
    otherwise = "Unwrap it with F.unwrap_udt" if isinstance(type, T.UserDefinedType) else "Cast it to string"
    refused = {REFUSED: type.simpleString(), REFUSED_FIX: CASTS.get(kind.__name__, otherwise)}
    return pa.field(name, pa.null(), metadata=refused)
