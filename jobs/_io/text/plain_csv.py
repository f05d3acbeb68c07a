"""Compute the `TextStats` of large delimited files with pyarrow's parser, which is faster than Spark's.

Spark reads the rows afterwards, so this accepts only *plain* text, which both parsers split alike: UTF-8 with no
control characters, and with equally many cells in each line. Quotes enclose whole cells, and close on the line on which
they open.
"""

from __future__ import annotations

import codecs
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyspark.sql import SparkSession

from tensorspan.bridge.internal import Task

from ..cells.stats import TextStats, merged_survey, survey_task
from ..files import compression_of
from ..table import ReadRequest, map_partitions_json
from .dialect import DELIMITERS, Dialect

STRETCH_BYTES = 32 << 20
PRINTABLE = bytes(range(32, 256))


class Stretch(NamedTuple):
    """A byte range: the lines that begin after `start`, up to the one that holds `stop`. From 0, the first line too."""

    path: str
    start: int
    stop: int


class NotPlain(Exception):
    pass


def plain_survey(
    spark: SparkSession, files: Sequence[Path], dialect: Dialect, request: ReadRequest
) -> TextStats | None:
    """Return the files' statistics, or None if any of their text isn't plain."""
    if dialect.delimiter not in DELIMITERS or dialect.escape != '"' or any(map(compression_of, files)):
        return None
    stretches = [
        Stretch(str(file), start, start + STRETCH_BYTES)
        for file in files
        for start in range(0, file.stat().st_size, STRETCH_BYTES)
    ]
    survey = survey_task(range(len(dialect.names)), dialect.names, request)
    task = functools.partial(_survey_stretches, survey, stretches, dialect)
    reports = map_partitions_json(spark.range(len(stretches)), task, is_small=False)
    return None if None in reports else merged_survey(reports)


def _survey_stretches(
    survey: Task,
    stretches: Sequence[Stretch],
    dialect: Dialect,
    numbers: Iterable[pa.RecordBatch],
    partition: int | None,
) -> str:
    assigned = (stretches[number] for batch in numbers for number in batch.column(0).to_pylist())
    try:
        return survey((batch for stretch in assigned for batch in _parsed(stretch, dialect)), partition)
    except (NotPlain, OSError):  # Spark's own pass then reports the fault, if there is one.
        return json.dumps(None)


def _parsed(stretch: Stretch, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """Parse a byte range into batches for `survey_task`: an all-null column of corrupt records, then the cells."""
    lines = _lines(stretch)
    if not lines:
        return
    unusual = lines.translate(None, PRINTABLE + b"\n" + dialect.delimiter.encode())
    if unusual and len(unusual) != lines.count(b"\r\n"):
        raise NotPlain
    if stretch.start and lines.startswith(codecs.BOM_UTF8):  # pyarrow would drop these bytes.
        raise NotPlain
    if b'"' in lines and not _has_plain_quotes(lines.removeprefix(codecs.BOM_UTF8), dialect.delimiter):
        raise NotPlain

    columns = [f"r{position}" for position in range(len(dialect.names))]
    has_header = dialect.header and not stretch.start
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(lines),
            pyarrow.csv.ReadOptions(
                column_names=columns, skip_rows=has_header, use_threads=False, block_size=len(lines)
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(columns, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        raise NotPlain from None
    yield from table.add_column(0, "corrupt", pa.nulls(len(table))).to_batches()


def _has_plain_quotes(lines: bytes, delimiter: str) -> bool:
    delimiter = re.escape(delimiter)
    bare = rf'[^"{delimiter}\r\n]*'
    quoted = r'"(?:[^"\r\n]|"")*"'
    cell = f"(?:{bare}|{quoted})"
    pattern = rf"\A(?:{cell}[{delimiter}\r\n])*{cell}\z"
    return pc.match_substring_regex(pa.scalar(lines, pa.large_binary()), pattern).as_py()


def _lines(stretch: Stretch) -> bytes:
    with open(stretch.path, "rb") as file:
        if stretch.start:
            file.seek(stretch.start)
            file.readline()
        begin = file.tell()
        file.seek(stretch.stop)
        file.readline()
        length = file.tell() - begin
        file.seek(begin)
        return file.read(length)
