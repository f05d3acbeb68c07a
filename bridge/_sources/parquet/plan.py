"""Translate Spark's physical plan to a `Scan`. This is an allow-list: whatever it doesn't name is declined."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql.types import StructType

from ..._base.errors import Declined
from ..spark_types import arrow_schema
from .expressions import Attributes, Expression, columns_in, compared_columns, parse, parse_or_postpone
from .stored_fields import FIRST_ICEBERG_METADATA_ID, StoredField, from_iceberg, from_spark

Step = Mapping[str, Any]  # a node of the plan, as java/PlanDescriber.java describes it

SPARK_PACKAGE = "org.apache.spark.sql.execution."
DELTA_PACKAGE = "org.apache.spark.sql.delta."
TRANSPARENT_STEPS = {"WholeStageCodegenExec", "InputAdapter", "ColumnarToRowExec"}

PARQUET = SPARK_PACKAGE + "datasources.parquet.ParquetFileFormat"
DELTA = DELTA_PACKAGE + "DeltaParquetFileFormat"
ICEBERG = "org.apache.iceberg.spark.source.SparkBatchQueryScan"
# The classes that may list each format's files. Hudi and others have classes of their own, which change the rows.
INDEXES = {
    PARQUET: [
        SPARK_PACKAGE + "datasources.InMemoryFileIndex",
        SPARK_PACKAGE + "datasources.CatalogFileIndex",
        SPARK_PACKAGE + "streaming.MetadataLogFileIndex",
        SPARK_PACKAGE + "streaming.runtime.MetadataLogFileIndex",
    ],
    DELTA: [DELTA_PACKAGE + "stats.PreparedDeltaFileIndex", DELTA_PACKAGE + "files.TahoeLogFileIndex"],
}
# Spark's and Delta's readers fill in columns of these names.
IS_DELETED = "__delta_internal_is_row_deleted"
GENERATED_COLUMNS = ("_tmp_metadata_row_index", "__delta_internal_row_index", IS_DELETED)

DELETED = -1  # the index of the int8 column that is 1 for a deleted row, and 0 for any other


class Split(NamedTuple):
    """A part of a file: the row groups whose midpoints lie in the `length` bytes from `start`.

    `constants` has the index and the value of each column that the file is partitioned by. `deletes` say where to find
    its deleted rows, as deletes.py describes.
    """

    uri: str
    start: int
    length: int
    file_size: int
    constants: Sequence[tuple[int, Any]]
    deletes: Sequence[tuple[str, str | None, Any]]


class ParquetReadSettings(NamedTuple):
    """The settings that change what Spark reads from a file.

    With `widens`, an older file may store a column in a narrower type than the table has now.
    """

    case_sensitive: bool
    datetime_rebase: str
    int96_rebase: str
    converts_int96: bool
    widens: bool


@dataclass(frozen=True)
class Scan:
    """What to read from the Parquet files, and the filters and outputs to compute from it.

    Expressions refer to columns by index. A column's values are a constant of the split if it has one, and otherwise
    those of the file's field in `stored`.
    """

    types: Mapping[int, pa.DataType]
    stored: Mapping[int, StoredField]
    compared: frozenset[int]  # the columns whose values a filter looks at
    settings: ParquetReadSettings
    filters: tuple[Expression, ...]
    outputs: tuple[Expression, ...]


class _Table(NamedTuple):
    """What a plan's leaf reads. `columns` has an expression for each of its outputs that is not metadata."""

    columns: dict[int, Expression]
    stored: dict[int, StoredField]
    settings: ParquetReadSettings
    filters: tuple[Expression, ...] = ()


def plan_scan(steps: Sequence[Step]) -> Scan:
    """Build a `Scan` from the plan's nodes, which are listed from the root to the leaf. Raises `Declined`."""
    *upper, leaf = steps
    for step in upper:
        if _kind(step) not in {*TRANSPARENT_STEPS, "FilterExec", "ProjectExec"}:
            raise Declined(f"the plan has the step {_simple_name(step['class'])}")
    if "format" not in leaf:
        raise Declined(f"the plan has the step {_simple_name(leaf['class'])}")
    if leaf["hasSubquery"]:
        raise Declined("a subquery chooses the partitions")
    table = _iceberg_table(leaf) if leaf["format"] == ICEBERG else _file_source_table(leaf)

    metadata = Declined("the plan reads _metadata")
    columns = [table.columns.get(index, metadata) for index in range(len(leaf["output"]))]
    attributes = _by_id(leaf, columns)
    filters = list(table.filters)
    for step in reversed(upper):
        if _kind(step) == "FilterExec":
            filters.append(parse(step["condition"], attributes))
        elif _kind(step) == "ProjectExec":
            columns = [parse_or_postpone(column, attributes) for column in step["columns"]]
            attributes = _by_id(step, columns)
    outputs = []
    for column in columns:
        if isinstance(column, Declined):
            raise column
        outputs.append(column)
    types = {column.argument: column.type for used in (*filters, *outputs) for column in columns_in(used)}
    return Scan(
        types=types,
        stored={index: field for index, field in table.stored.items() if index in types},
        compared=frozenset(index for expression in filters for index in compared_columns(expression)),
        settings=table.settings,
        filters=tuple(filters),
        outputs=tuple(outputs),
    )


def _file_source_table(leaf: Step) -> _Table:
    """Describe a scan of Parquet or Delta. Its outputs are the stored columns, the partition columns and metadata."""
    if leaf["format"] not in INDEXES:
        raise Declined(f"the files are read by {_simple_name(leaf['format'])}")
    if leaf["index"] not in INDEXES[leaf["format"]]:
        raise Declined(f"the files are listed by {_simple_name(leaf['index'])}")
    if leaf["ignoresBadFiles"]:
        raise Declined("ignoreCorruptFiles or ignoreMissingFiles is on")
    columns = {}
    stored = {}
    schema = _schema(leaf["schema"])
    for index, (field, described) in enumerate(zip(schema, json.loads(leaf["storedSchema"])["fields"], strict=True)):
        if field.name == IS_DELETED and leaf.get("hasDeletionVectors"):  # Delta has put a filter on it into the plan.
            columns[index] = _column(DELETED, pa.int8())
        elif field.name in leaf["columns"] and field.name not in GENERATED_COLUMNS:
            columns[index] = _column(index, field.type)
            stored[index] = from_spark(field, described, uses_ids=leaf["fieldIds"])
    for index, field in enumerate(_schema(leaf["partitionSchema"]), len(schema)):
        columns[index] = _column(index, field.type)
    settings = ParquetReadSettings(
        case_sensitive=leaf["caseSensitive"],
        datetime_rebase=leaf["datetimeRebase"],
        int96_rebase=leaf["int96Rebase"],
        converts_int96=leaf["int96Conversion"],
        widens=leaf["format"] == DELTA,
    )
    return _Table(columns, stored, settings)


def _iceberg_table(leaf: Step) -> _Table:
    """Describe a scan of Iceberg, whose reader drops the deleted rows itself and never rebases a date."""
    pairs = zip(_schema(leaf["schema"]), json.loads(leaf["storedSchema"])["fields"], strict=True)
    stored = {
        index: from_iceberg(field, described)
        for index, (field, described) in enumerate(pairs)
        if described["id"] < FIRST_ICEBERG_METADATA_ID
    }
    columns = {index: _column(index, column.field.type) for index, column in stored.items()}
    settings = ParquetReadSettings(True, "CORRECTED", "CORRECTED", converts_int96=False, widens=True)
    is_live = Expression("equal", pa.bool_(), (_column(DELETED, pa.int8()), Expression("constant", pa.int8(), (), 0)))
    return _Table(columns, stored, settings, (is_live,))


def _column(index: int, type: pa.DataType) -> Expression:
    return Expression("column", type, (), index)


def _schema(text: str) -> pa.Schema:
    return arrow_schema(StructType.fromJson(json.loads(text)), tensor_forms=False)


def _by_id(step: Step, columns: Sequence[Expression | Declined]) -> Attributes:
    return {attribute["id"]: column for attribute, column in zip(step["output"], columns, strict=True)}


def _kind(step: Step) -> str:
    return str(step["class"]).removeprefix(SPARK_PACKAGE)


def _simple_name(class_name: str) -> str:
    return class_name.rpartition(".")[2]
