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
from .expressions import Expression, compared_columns, parse

Step = Mapping[str, Any]  # a node of the plan, as java/PlanDescriber.java describes it

SPARK_PACKAGE = "org.apache.spark.sql.execution."
TRANSPARENT_STEPS = {"WholeStageCodegenExec", "InputAdapter", "ColumnarToRowExec"}
# Delta, Hudi and others have classes of their own here, which delete rows and rename columns.
FORMAT = SPARK_PACKAGE + "datasources.parquet.ParquetFileFormat"
INDEXES = ("InMemoryFileIndex", "CatalogFileIndex", "MetadataLogFileIndex")
ROW_INDEX = "_tmp_metadata_row_index"  # Spark's reader fills in a column of this name.


class Split(NamedTuple):
    """A part of a file: the row groups whose midpoints lie in the `length` bytes from `start`."""

    uri: str
    start: int
    length: int
    file_size: int
    partition_values: Sequence[Any]


class ParquetReadSettings(NamedTuple):
    """The settings that change what Spark reads from a file."""

    case_sensitive: bool
    datetime_rebase: str
    int96_rebase: str
    converts_int96: bool


@dataclass(frozen=True)
class Scan:
    """What to read from the Parquet files, and the filters and outputs to compute from it.

    Expressions refer to columns by index: first those of `stored`, which come from the files, and then the partition
    columns of `partitioned`.
    """

    stored: pa.Schema
    partitioned: pa.Schema
    with_defaults: frozenset[str]  # stored columns that have a default value where a file lacks them
    compared: frozenset[str]  # stored columns whose values a filter looks at
    settings: ParquetReadSettings
    filters: tuple[Expression, ...]
    outputs: tuple[Expression, ...]


def plan_scan(steps: Sequence[Step]) -> Scan:
    """Build a `Scan` from the plan's nodes, which are listed from the root to the leaf. Raises `Declined`."""
    *upper, leaf = steps
    for step in upper:
        if _kind(step) not in {*TRANSPARENT_STEPS, "FilterExec", "ProjectExec"}:
            raise Declined(f"the plan has the step {_simple_name(step['class'])}")
    _check_leaf(leaf)
    stored = _schema(leaf["schema"])
    partitioned = _schema(leaf["partitionSchema"])
    types = [*stored.types, *partitioned.types]
    if len(types) != len(leaf["output"]) or ROW_INDEX in stored.names or not set(stored.names) <= set(leaf["columns"]):
        raise Declined("the plan reads _metadata")

    outputs = [Expression("column", type, (), index) for index, type in enumerate(types)]
    attributes = _by_id(leaf, outputs)
    filters = []
    for step in reversed(upper):
        if _kind(step) == "FilterExec":
            filters.append(parse(step["condition"], attributes))
        elif _kind(step) == "ProjectExec":
            outputs = [parse(column, attributes) for column in step["columns"]]
            attributes = _by_id(step, outputs)
    compared = {index for expression in filters for index in compared_columns(expression)}
    fields = json.loads(leaf["schema"])["fields"]
    return Scan(
        stored=stored,
        partitioned=partitioned,
        with_defaults=frozenset(field["name"] for field in fields if "EXISTS_DEFAULT" in field["metadata"]),
        compared=frozenset(name for index, name in enumerate(stored.names) if index in compared),
        settings=ParquetReadSettings(
            leaf["caseSensitive"], leaf["datetimeRebase"], leaf["int96Rebase"], leaf["int96Conversion"]
        ),
        filters=tuple(filters),
        outputs=tuple(outputs),
    )


def _check_leaf(leaf: Step) -> None:
    if _kind(leaf) != "FileSourceScanExec":
        raise Declined(f"the plan has the step {_simple_name(leaf['class'])}")
    if leaf["format"] != FORMAT:
        raise Declined(f"the files are read by {_simple_name(leaf['format'])}")
    if not leaf["index"].startswith(SPARK_PACKAGE) or _simple_name(leaf["index"]) not in INDEXES:
        raise Declined(f"the files are listed by {_simple_name(leaf['index'])}")
    if leaf["hasSubquery"]:
        raise Declined("a subquery chooses the partitions")
    if leaf["ignoresBadFiles"]:
        raise Declined("ignoreCorruptFiles or ignoreMissingFiles is on")
    if leaf["fieldIds"]:
        raise Declined("spark.sql.parquet.fieldId.read.enabled is on")


def _schema(text: str) -> pa.Schema:
    return arrow_schema(StructType.fromJson(json.loads(text)), tensor_forms=False)


def _by_id(step: Step, expressions: Sequence[Expression]) -> dict[int, Expression]:
    return {attribute["id"]: expression for attribute, expression in zip(step["output"], expressions, strict=True)}


def _kind(step: Step) -> str:
    return str(step["class"]).removeprefix(SPARK_PACKAGE)


def _simple_name(class_name: str) -> str:
    return class_name.rpartition(".")[2]
