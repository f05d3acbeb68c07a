"""Read a job's data source into a `Table`: a DataFrame, a file, a folder, a glob, `table:NAME` or `sql:QUERY`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from tensorspan.bridge._base.spark import is_dataframe, numbered_without_collation

from .._base.errors import JobError
from . import files as _files
from .cells.typed_columns import typed_columns
from .columnar.read import read_columnar
from .staging import InputFiles, locate
from .table import DataSource, ReadRequest, Table
from .text.read import read_text


def read_table(spark: SparkSession, source: DataSource, request: ReadRequest) -> Table:
    if is_dataframe(source):
        return _positional(source, "the DataFrame", request)
    assert isinstance(source, str | os.PathLike)
    source = os.fspath(source)
    if source.startswith("sql:"):
        return _positional(spark.sql(source.removeprefix("sql:")), "the query", request)
    if source.startswith("table:"):
        name = source.removeprefix("table:")
        partitions = frozenset[str]()
        frame = spark.table(name)
        with contextlib.suppress(AnalysisException):  # Not every catalog can list a table's columns.
            partitions = frozenset(column.name for column in spark.catalog.listColumns(name) if column.isPartition)
        return _positional(frame, f"the table {name}", request, partitions)

    located = locate(spark, source)
    format = request.options.format or _format(located)
    if format in ("parquet", "orc"):
        frame, names = read_columnar(spark, located, format, request)
        return Table(frame, tuple(names), source, located.partitions, request.habits, located.is_small)
    text = read_text(spark, located, format, request)
    frame, habits = typed_columns(text, request)
    return Table(frame, tuple(text.names), source, located.partitions, habits, located.is_small)


def _positional(frame: DataFrame, source: str, request: ReadRequest, partitions: frozenset[str] = frozenset()) -> Table:
    """Wrap a DataFrame as a `Table`, with its columns renamed by position. Raises `JobError` for a stream."""
    if frame.isStreaming:
        raise JobError(f"{source} is a stream, which has no end. Store its rows first, or use foreachBatch.")
    return Table(numbered_without_collation(frame), tuple(frame.columns), source, partitions, request.habits)


def _format(located: InputFiles) -> str:
    formats = {
        _files.format_of(file) if isinstance(file, Path) else _files.format_by_name(file): file
        for file in located.files
    }
    if len(formats) > 1 or None in formats:
        described = ", ".join(f"{file} is {format or 'unknown'}" for format, file in formats.items())
        raise JobError(f"{located.shown} is not all of one known format: {described}. Use a glob, or --format.")
    return str(next(iter(formats)))
