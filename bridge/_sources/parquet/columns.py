"""Match a Parquet file's columns to those that Spark's scan reads, and decline where the two readers could differ."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..._arrow.lists import is_bytes
from ..._arrow.schema import REFUSED
from ..._base.errors import Declined
from .plan import Scan
from .stored_fields import StoredField

# Spark may rebase an earlier value from the Julian calendar, or refuse it.
FIRST_UNREBASED_DAY = -141_426  # 1582-10-16
FIRST_UNREBASED_TIME = -2_208_902_400_000_000  # 1900-01-02, in microseconds
# Outside the years 1 to 9999, the two readers' arithmetic on INT96 overflows differently.
INT96_RANGE = (-62_135_596_800_000_000, 253_402_300_799_999_999)
SPARK_VERSION = b"org.apache.spark.version"
FIELD_ID = b"PARQUET:field_id"

# A list whose element has another name may follow one of Parquet's older, ambiguous layouts.
ELEMENT_NAMES = ("element", "item")

Bounds = tuple[Any, Any]  # the lowest and the highest value that is certain to be Spark's, or None for no bound
Path = tuple[str, ...]


class Leaf(NamedTuple):
    """A primitive column of the file. `number` is its index there."""

    number: int
    bounds: Bounds | None
    in_milliseconds: bool


class Match(NamedTuple):
    """The file's field for a `StoredField`. It is a leaf, or has a match for each child that the file doesn't lack."""

    name: str
    children: tuple[Match | None, ...] = ()
    leaf: Leaf | None = None


Matches = Mapping[int, Match | None]  # by the index of the scan's column


def leaves_of(matches: Iterable[Match | None]) -> Iterator[Leaf]:
    for match in filter(None, matches):
        if match.leaf:
            yield match.leaf
        yield from leaves_of(match.children)


def match_columns(scan: Scan, file: pq.ParquetFile, constants: Container[int]) -> Matches:
    """Match each stored column that isn't among `constants`, or give None if the file lacks it. Raises `Declined`."""
    columns = {index: column for index, column in scan.stored.items() if index not in constants}
    matched = _Matcher(scan, file).match_fields(columns.values(), file.schema_arrow, ())
    matches = dict(zip(columns, matched, strict=True))
    for index in scan.compared & matches.keys():
        # Spark rounds a filter's constant to milliseconds too, and so may skip rows that would pass.
        if any(leaf.in_milliseconds for leaf in leaves_of([matches[index]])):
            raise Declined(f"stores {columns[index].field.name!r}, which a filter compares, in milliseconds")
    return matches


class _Matcher:
    def __init__(self, scan: Scan, file: pq.ParquetFile) -> None:
        self._settings = scan.settings
        self._schema = file.schema
        self._indices = {tuple(path): index for index, path in enumerate(file.reader.column_paths)}
        self._writer = file.metadata.created_by or ""
        keys = file.metadata.metadata or {}
        self._has_safe_int96 = _has_safe_int96(self._writer, keys)
        self._rebases_dates = _may_rebase(keys, scan.settings.datetime_rebase, b"3.0.0", b"legacyDateTime")
        self._rebases_int96 = _may_rebase(keys, scan.settings.int96_rebase, b"3.1.0", b"legacyINT96")

    def match_fields(self, wanted: Iterable[StoredField], fields: Iterable[pa.Field], path: Path) -> list[Match | None]:
        """Match the fields of a struct, or the columns if `path` is empty, among the file's `fields` there."""
        by_key: dict[str | int, list[pa.Field]] = {}  # by name, and by id
        has_ids = False
        for field in fields:
            by_key.setdefault(self._folded(field.name), []).append(field)
            if id := (field.metadata or {}).get(FIELD_ID):
                by_key.setdefault(int(id), []).append(field)
                has_ids = True
        matches: list[Match | None] = []
        for stored in wanted:
            if stored.id is not None and not has_ids:
                raise Declined("has no field ids")
            if found := self._find(stored, by_key):
                matches.append(self._match(stored, found, path))
            else:
                _check_may_be_missing(stored)
                matches.append(None)
        return matches

    def _folded(self, name: str) -> str:
        return name if self._settings.case_sensitive else name.lower()

    def _find(self, stored: StoredField, by_key: Mapping[str | int, list[pa.Field]]) -> pa.Field | None:
        candidates = by_key.get(self._folded(stored.name) if stored.id is None else stored.id, [])
        if len(candidates) > 1:
            raise Declined(f"has {len(candidates)} columns called {stored.name!r}")
        if not candidates:
            return None
        name = candidates[0].name
        if stored.id is None and name != stored.name and not (stored.name + name).isascii():
            raise Declined(f"spells {stored.name!r} as {name!r}")
        return candidates[0]

    def _match(self, stored: StoredField, field: pa.Field, parent: Path) -> Match:
        """Walk Spark's type and that of the file's `field` together. Raises `Declined`."""
        _check_supported(stored.field)
        type = stored.field.type
        path = (*parent, field.name)
        if pa.types.is_struct(type) and pa.types.is_struct(field.type):
            children = self.match_fields(stored.children, field.type, path)
            if not any(children):  # Then nothing that is read shows which of the structs are null.
                raise Declined(f"lacks all the fields of {'.'.join(path)!r} that are read")
        elif pa.types.is_map(type) and pa.types.is_map(field.type):
            parts = zip(stored.children, (field.type.key_field, field.type.item_field), strict=True)
            children = [self._match(inner, part, (*path, "key_value")) for inner, part in parts]
        elif pa.types.is_list(type) and pa.types.is_list(field.type) and field.type.value_field.name in ELEMENT_NAMES:
            children = [self._match(stored.children[0], field.type.value_field, (*path, "list"))]
        elif path in self._indices and not pa.types.is_nested(field.type):
            return Match(field.name, leaf=self._leaf(type, path))
        else:
            raise Declined(f"lays out {'.'.join(path)!r} in another way than Spark does")
        return Match(field.name, tuple(children))

    def _leaf(self, type: pa.DataType, path: Path) -> Leaf:
        column = self._schema.column(self._indices[path])
        physical = column.physical_type
        logical = json.loads(column.logical_type.to_json())
        is_widened = self._settings.widens and _stores_narrower_type(physical, logical, type)
        if not is_widened and not _stores_type(physical, logical, type):
            raise Declined(f"stores {'.'.join(path)!r} as {physical} {column.logical_type}, and Spark wants {type}")
        if physical == "INT96" and self._settings.converts_int96:
            raise Declined("has INT96 timestamps, and spark.sql.parquet.int96TimestampConversion is on")
        if physical == "INT96" and not self._has_safe_int96:
            raise Declined(f"has INT96 timestamps from {self._writer!r}, which neither Spark nor Impala wrote")
        in_milliseconds = logical.get("timeUnit") == "milliseconds"
        return Leaf(self._indices[path], self._bounds(type, physical), in_milliseconds)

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


def _check_may_be_missing(stored: StoredField) -> None:
    """Raise `Declined` unless Spark is sure to read nulls for a field that the file lacks."""
    if stored.has_default:
        raise Declined(f"lacks the column {stored.field.name!r}, which has a default")
    if stored.id is None and not stored.name.isascii():  # Java and Python may fold the case of such a name differently.
        raise Declined(f"lacks the column {stored.name!r}")
    _check_supported(stored.field)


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


def _stores_narrower_type(physical: str, logical: Mapping[str, Any], type: pa.DataType) -> bool:
    """Return whether the column holds a type of the same kind whose values are all exact in `type`."""
    if pa.types.is_integer(type):
        narrower = [other for other in (pa.int8(), pa.int16(), pa.int32()) if other.bit_width < type.bit_width]
        return any(_stores_type(physical, logical, other) for other in narrower)
    if pa.types.is_decimal(type):
        return logical["Type"] == "Decimal" and logical["scale"] == type.scale and logical["precision"] < type.precision
    return bool(type == pa.float64() and _stores_type(physical, logical, pa.float32()))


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
