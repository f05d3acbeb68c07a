"""Match a Parquet file's columns to those that Spark's scan reads, and decline where the two readers could differ."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..._arrow.lists import is_bytes
from ..._arrow.schema import REFUSED
from ..._base.errors import Declined
from .plan import Scan

# Spark may rebase an earlier value from the Julian calendar, or refuse it.
FIRST_UNREBASED_DAY = -141_426  # 1582-10-16
FIRST_UNREBASED_TIME = -2_208_902_400_000_000  # 1900-01-02, in microseconds
# Outside the years 1 to 9999, the two readers' arithmetic on INT96 overflows differently.
INT96_RANGE = (-62_135_596_800_000_000, 253_402_300_799_999_999)
SPARK_VERSION = b"org.apache.spark.version"

# A list whose element has another name may follow one of Parquet's older, ambiguous layouts.
ELEMENT_NAMES = ("element", "item")

Bounds = tuple[Any, Any]  # the lowest and the highest value that is certain to be Spark's, or None for no bound
Path = tuple[str, ...]


class Leaf(NamedTuple):
    """A primitive column of the file, and its index there.

    `steps` lead to it from its top-level column. Each is a struct field's index, or None for the items of a list or
    map.
    """

    number: int
    steps: tuple[int | None, ...]
    bounds: Bounds | None
    in_milliseconds: bool


class Match(NamedTuple):
    """The file's name and primitive columns for one top-level column of the scan."""

    name: str
    leaves: tuple[Leaf, ...]


def match_columns(scan: Scan, file: pq.ParquetFile) -> list[Match | None]:
    """Return a `Match` for each of the scan's stored columns, or None where the file lacks it. Raises `Declined`."""
    matcher = _Matcher(scan, file)
    return [matcher.match(field) for field in scan.stored]


class _Matcher:
    def __init__(self, scan: Scan, file: pq.ParquetFile) -> None:
        self._scan = scan
        self._schema = file.schema
        self._indices = {tuple(path): index for index, path in enumerate(file.reader.column_paths)}
        self._fields = self._by_name(file.schema_arrow)
        self._writer = file.metadata.created_by or ""
        keys = file.metadata.metadata or {}
        self._has_safe_int96 = _has_safe_int96(self._writer, keys)
        self._rebases_dates = _may_rebase(keys, scan.settings.datetime_rebase, b"3.0.0", b"legacyDateTime")
        self._rebases_int96 = _may_rebase(keys, scan.settings.int96_rebase, b"3.1.0", b"legacyINT96")

    def match(self, spark_field: pa.Field) -> Match | None:
        file_field = self._find(self._fields, spark_field.name)
        if file_field is not None:
            leaves = tuple(self._leaves(spark_field, file_field.type, (file_field.name,), ()))
            # Spark rounds a filter's constant to milliseconds too, and so may skip rows that would pass.
            if spark_field.name in self._scan.compared and any(leaf.in_milliseconds for leaf in leaves):
                raise Declined(f"stores {spark_field.name!r}, which a filter compares, in milliseconds")
            return Match(file_field.name, leaves)
        if spark_field.name in self._scan.with_defaults:
            raise Declined(f"lacks the column {spark_field.name!r}, which has a default")
        if not spark_field.name.isascii():  # Java and Python may fold the case of such a name differently.
            raise Declined(f"lacks the column {spark_field.name!r}")
        _check_supported(spark_field)
        return None

    def _by_name(self, fields: Any) -> dict[str, list[pa.Field]]:
        by_name: dict[str, list[pa.Field]] = {}
        for field in fields:
            by_name.setdefault(self._folded(field.name), []).append(field)
        return by_name

    def _folded(self, name: str) -> str:
        return name if self._scan.settings.case_sensitive else name.lower()

    def _find(self, fields: Mapping[str, list[pa.Field]], name: str) -> pa.Field | None:
        candidates = fields.get(self._folded(name), [])
        if len(candidates) > 1:
            raise Declined(f"has {len(candidates)} columns called {name!r}")
        if candidates and candidates[0].name != name and not (name + candidates[0].name).isascii():
            raise Declined(f"spells {name!r} as {candidates[0].name!r}")
        return candidates[0] if candidates else None

    def _leaves(
        self, spark_field: pa.Field, file_type: pa.DataType, path: Path, steps: tuple[int | None, ...]
    ) -> Iterator[Leaf]:
        """Walk Spark's type and the file's type `file_type` together, and yield the leaves. Raises `Declined`."""
        _check_supported(spark_field)
        type = spark_field.type
        if pa.types.is_struct(type) and pa.types.is_struct(file_type) and type.num_fields:
            fields = self._by_name(file_type)
            for index, field in enumerate(type):
                inner = self._find(fields, field.name)
                if inner is None or inner.name != field.name:
                    raise Declined(f"lacks the field {'.'.join((*path, field.name))!r}")
                yield from self._leaves(field, inner.type, (*path, field.name), (*steps, index))
        elif pa.types.is_map(type) and pa.types.is_map(file_type):
            yield from self._leaves(type.key_field, file_type.key_type, (*path, "key_value", "key"), (*steps, None, 0))
            yield from self._leaves(
                type.item_field, file_type.item_type, (*path, "key_value", "value"), (*steps, None, 1)
            )
        elif pa.types.is_list(type) and pa.types.is_list(file_type) and file_type.value_field.name in ELEMENT_NAMES:
            inside = (*path, "list", file_type.value_field.name)
            yield from self._leaves(type.value_field, file_type.value_type, inside, (*steps, None))
        elif path in self._indices and not pa.types.is_nested(file_type):
            yield self._leaf(type, path, steps)
        else:
            raise Declined(f"lays out {'.'.join(path)!r} in another way than Spark does")

    def _leaf(self, type: pa.DataType, path: Path, steps: tuple[int | None, ...]) -> Leaf:
        column = self._schema.column(self._indices[path])
        physical = column.physical_type
        logical = json.loads(column.logical_type.to_json())
        if not _stores_type(physical, logical, type):
            raise Declined(f"stores {'.'.join(path)!r} as {physical} {column.logical_type}, and Spark wants {type}")
        if physical == "INT96" and self._scan.settings.converts_int96:
            raise Declined("has INT96 timestamps, and spark.sql.parquet.int96TimestampConversion is on")
        if physical == "INT96" and not self._has_safe_int96:
            raise Declined(f"has INT96 timestamps from {self._writer!r}, which neither Spark nor Impala wrote")
        in_milliseconds = logical.get("timeUnit") == "milliseconds"
        return Leaf(self._indices[path], steps, self._bounds(type, physical), in_milliseconds)

    def _bounds(self, type: pa.DataType, physical: str) -> Bounds | None:
        """Return the range in which values are sure to be read as Spark reads them, or None if no check is needed."""
        if physical == "INT96":
            return (FIRST_UNREBASED_TIME, INT96_RANGE[1]) if self._rebases_int96 else INT96_RANGE
        if pa.types.is_timestamp(type) and self._rebases_dates:
            return FIRST_UNREBASED_TIME, None
        if pa.types.is_date(type) and self._rebases_dates:
            return FIRST_UNREBASED_DAY, None
        if pa.types.is_decimal(type):  # A writer may have stored more digits than it declared.
            return None, None
        return None


def _check_supported(spark_field: pa.Field) -> None:
    if refused := (spark_field.metadata or {}).get(REFUSED):
        raise Declined(f"would be read as {refused.decode()}")


def _stores_type(physical: str, logical: Mapping[str, Any], type: pa.DataType) -> bool:
    """Return whether a column of this physical and logical type holds values of `type` that need no conversion."""
    annotation = logical["Type"]
    if pa.types.is_integer(type) or pa.types.is_duration(type):
        stored_bits = {"INT32": 32, "INT64": 64}.get(physical)
        signed = annotation == "None" or (annotation == "Int" and logical["isSigned"])
        return bool(stored_bits and signed and logical.get("bitWidth", stored_bits) == type.bit_width)
    if is_bytes(type):
        return physical == "BYTE_ARRAY" and annotation in ("None", "String")
    if pa.types.is_decimal(type):
        return annotation == "Decimal" and (logical["precision"], logical["scale"]) == (type.precision, type.scale)
    if pa.types.is_date(type):
        return annotation == "Date"
    if pa.types.is_timestamp(type):
        zoned = type.tz is not None
        if physical == "INT96":
            return zoned
        return (
            annotation == "Timestamp" and logical["timeUnit"] != "nanoseconds" and logical["isAdjustedToUTC"] == zoned
        )
    plain = {"BOOLEAN": pa.bool_(), "FLOAT": pa.float32(), "DOUBLE": pa.float64()}
    return annotation == "None" and plain.get(physical) == type


def _has_safe_int96(writer: str, keys: Mapping[bytes, bytes]) -> bool:
    """Return whether the writer never stores a negative time of day, as Flink and older Arrow do before 1970.

    pyarrow reads such a time as one 584 years later, which no check of the value can tell from a real one.
    """
    return writer.startswith("impala") or (writer.startswith("parquet-mr") and SPARK_VERSION in keys)


def _may_rebase(keys: Mapping[bytes, bytes], mode: str, first_gregorian_version: bytes, legacy_key: bytes) -> bool:
    """Return whether Spark may rebase the file's values from the Julian calendar.

    Spark's own files say which calendar they use. For all others, the session's mode decides.
    """
    version = keys.get(SPARK_VERSION)
    if version is None:
        return mode != "CORRECTED"
    return version < first_gregorian_version or b"org.apache.spark." + legacy_key in keys
