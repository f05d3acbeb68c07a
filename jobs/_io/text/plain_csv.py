"""Compute the `TextStats` of large local CSV files with pyarrow's parser, which is faster than Spark's.

Spark reads the rows afterwards, so this accepts only *plain* text, which both parsers split alike: UTF-8 with no
control characters, and with equally many cells in each line. Quotes enclose whole cells, and close on the line on which
they open. That also proves that Spark's tasks can split such a file at any line end.
"""

from __future__ import annotations

import codecs
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyspark.sql import SparkSession

from tensorspan.bridge.internal import Task

from ..cells.stats import TextStats, stats_task
from ..compression import compression_of
from ..table import ReadRequest, map_partitions_json
from .dialect import DELIMITERS, Dialect
from .text_file import TextFile

SPLIT_BYTES = 32 << 20
PRINTABLE = bytes(range(32, 256))

Split = tuple[str, int, int]  # a file's path, and a range of its bytes


class NotPlain(Exception):
    pass


def plain_csv_stats(spark: SparkSession, files: Sequence[TextFile], request: ReadRequest) -> TextStats | None:
    """Return the files' statistics, or None unless all are local, uncompressed, of one dialect and plain."""
    dialect = files[0].dialect
    if dialect is None or dialect.delimiter not in DELIMITERS or dialect.escape != '"':
        return None
    splits: list[Split] = []
    for file in files:
        if not isinstance(file.path, Path) or file.needs_copy or file.dialect != dialect or compression_of(file.path):
            return None
        starts = range(0, file.path.stat().st_size, SPLIT_BYTES)
        splits += [(str(file.path), start, start + SPLIT_BYTES) for start in starts]
    compute = stats_task(range(len(dialect.names)), dialect.names, request)
    task = functools.partial(_stats_of_splits, compute, splits, dialect)
    reports = map_partitions_json(spark.range(len(splits)), task, is_small=False)
    return None if None in reports else TextStats.merged(reports)


def _stats_of_splits(
    compute: Task, splits: Sequence[Split], dialect: Dialect, indices: Iterable[pa.RecordBatch], partition: int | None
) -> str:
    assigned = (splits[index] for batch in indices for index in batch.column(0).to_pylist())
    try:
        return compute((batch for split in assigned for batch in _parse(split, dialect)), partition)
    except (NotPlain, OSError):  # Spark's own pass then reports the fault, if there is one.
        return json.dumps(None)


def _parse(split: Split, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """Parse a split into batches for `stats_task`: an all-null column of corrupt records, then the cells."""
    path, start, stop = split
    lines = _read_lines(path, start, stop)
    if not lines:
        return
    loses_bom = start > 0 and lines.startswith(codecs.BOM_UTF8)  # pyarrow would drop these bytes, and Spark wouldn't.
    if loses_bom or not _is_plain(lines.removeprefix(codecs.BOM_UTF8), dialect.delimiter):
        raise NotPlain
    columns = [f"r{position}" for position in range(len(dialect.names))]
    has_header = dialect.has_header and start == 0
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


def _is_plain(lines: bytes, delimiter: str) -> bool:
    """Return whether the only control characters are line ends and delimiters, and all quotes enclose whole cells."""
    controls = lines.translate(None, PRINTABLE + b"\n" + delimiter.encode())
    if controls and len(controls) != lines.count(b"\r\n"):
        return False
    if b'"' not in lines:
        return True
    cell_ends = re.escape(delimiter) + r"\r\n"
    cell = rf'(?:[^"{cell_ends}]*|"(?:[^"\r\n]|"")*")'
    pattern = rf"\A(?:{cell}[{cell_ends}])*{cell}\z"
    return pc.match_substring_regex(pa.scalar(lines, pa.large_binary()), pattern).as_py()


def _read_lines(path: str, start: int, stop: int) -> bytes:
    """Read the lines that begin after the byte `start`, up to the one that holds `stop`. From 0, the first line too."""
    with open(path, "rb") as file:
        if start:
            file.seek(start)
            file.readline()
        begin = file.tell()
        file.seek(stop)
        file.readline()
        length = file.tell() - begin
        file.seek(begin)
        return file.read(length)
