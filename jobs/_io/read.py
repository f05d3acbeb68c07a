"""Read a job's data source into a `Table`: a DataFrame, a file, a folder, a glob, `table:NAME` or `sql:QUERY`."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from tensorspan.bridge._base.spark import is_dataframe, numbered_without_collation

from .._base.errors import JobError
from .columnar.read import read_columnar
from .compression import read_head
from .files import format_by_name
from .staging import InputFiles, locate
from .table import DataSource, ReadRequest, Table
from .text.read import read_text


def read_table(spark: SparkSession, source: DataSource, request: ReadRequest) -> Table:
    if is_dataframe(source):
        return _as_table(source, "the DataFrame", request)
    assert isinstance(source, str | os.PathLike)
    source = os.fspath(source)
    if source.startswith("sql:"):
        return _as_table(spark.sql(source.removeprefix("sql:")), "the query", request)
    if source.startswith("table:"):
        name = source.removeprefix("table:")
        partitions = frozenset[str]()
        frame = spark.table(name)
        with contextlib.suppress(AnalysisException):  # Not every catalog can list a table's columns.
            partitions = frozenset(column.name for column in spark.catalog.listColumns(name) if column.isPartition)
        return _as_table(frame, f"the table {name}", request, partitions)

    inputs = locate(spark, source)
    format = request.options.format or _common_format(inputs)
    if format in ("csv", "json"):
        return read_text(spark, inputs, format, request)
    frame, names = read_columnar(spark, inputs, format, request)
    return Table(frame, tuple(names), source, inputs.partitions, request.habits, inputs.is_small)


def _as_table(frame: DataFrame, source: str, request: ReadRequest, partitions: frozenset[str] = frozenset()) -> Table:
    """Wrap a DataFrame as a `Table`, with its columns renamed by position. Raises `JobError` for a stream."""
    if frame.isStreaming:
        raise JobError(f"{source} is a stream, which has no end. Store its rows first, or use foreachBatch.")
    return Table(numbered_without_collation(frame), tuple(frame.columns), source, partitions, request.habits)


def _common_format(inputs: InputFiles) -> str:
    formats = {_format_of(file): file for file in inputs.files}
    if len(formats) > 1 or None in formats:
        described = ", ".join(f"{file} is {format or 'unknown'}" for format, file in formats.items())
        raise JobError(f"{inputs.shown} is not all of one known format: {described}. Use a glob, or --format.")
    return str(next(iter(formats)))


def _format_of(file: Path | str) -> str | None:
    """Tell a local file's format from its first bytes and its name, and a remote one's from its name alone."""
    if not isinstance(file, Path):
        return format_by_name(file)
    head = read_head(file, 4096)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"ORC") and b"\0" in head:
        return "orc"
    if head.startswith(b"\xd0\xcf\x11\xe0"):  # the signature of an .xls file
        raise JobError(f"{file} is an Excel workbook. Save the sheet as CSV.")
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # in any of Unicode's encodings
    looks_like_json = re.match(rb'(\[\s*)?\{\s*"', start)
    return format_by_name(file.name) or ("json" if looks_like_json else "csv")
