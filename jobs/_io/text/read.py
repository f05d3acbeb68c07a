"""Read CSV or JSON files into typed columns, and report a malformed record with its line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from tensorspan.bridge._base.encoding import UTF_8

from ..._base.errors import JobError
from ..cells.stats import Finding, TextStats
from ..cells.typed_columns import TextTable, typed_columns
from ..compression import check_readable
from ..sql import CORRUPT
from ..staging import InputFiles, stage
from ..table import ReadRequest, Table
from .csv_files import parse_csv
from .dialect import check_records
from .encoding import open_text, whole_encoding
from .json_files import FaultyJson, check_json, parse_json
from .text_file import TextFile, describe_file


def read_text(spark: SparkSession, inputs: InputFiles, format: str, request: ReadRequest) -> Table:
    """Read CSV or JSON files, and check every record. Raises `JobError` for a malformed one.

    The start of each file decides how Spark parses it. Only if the result looks wrong does the driver go through local
    files, to name the faulty line, or to find that Spark needs repaired copies.
    """
    files = _describe_files(spark, inputs, format, request)
    table = _parse(spark, inputs, files, request)
    if inputs.is_local and _looks_wrong(table.stats, format):
        examined = [_examine(file, request, is_misread=table.stats.corrupt > 0) for file in files]
        if examined != files:
            files = examined
            table = _parse(spark, inputs, files, request)
    _note_encodings(files, request)
    _check_parsed(table, inputs, request)

    frame, csv_options = typed_columns(table, request)
    csv_options = replace(csv_options, encoding=_named_encoding(files, request))
    return Table(frame, tuple(table.names), inputs.shown, inputs.partitions, csv_options, inputs.is_small)


def _describe_files(spark: SparkSession, inputs: InputFiles, format: str, request: ReadRequest) -> list[TextFile]:
    """Describe each local file. Remote files are taken to be like their first, since each look is a Spark job."""
    if not inputs.is_local:
        first = describe_file(spark, inputs.files[0], format, request)
        return [replace(first, path=path) for path in inputs.files]
    files = [describe_file(spark, path, format, request) for path in inputs.files]
    for file in files[:3]:
        if file.dialect and file.dialect.title:
            request.console.note(
                f"skipped {file.skipped_lines} line(s) above the header of {file.path}: {file.dialect.title!r}"
            )
    return files


def _parse(spark: SparkSession, inputs: InputFiles, files: Sequence[TextFile], request: ReadRequest) -> TextTable:
    """Parse the files with Spark. If it gives up on local ones, raise an error that names the file and the cause."""
    staged = stage(spark, inputs, request.scratch, {file.path: file.write_copy for file in files if file.needs_copy})
    parse = parse_csv if files[0].dialect else parse_json
    local_files = files if inputs.is_local else []
    try:
        return parse(staged, files, request)
    except FaultyJson:
        for file in local_files:
            _examine(file, request, is_misread=True)
        raise
    except (PySparkException, Py4JJavaError):
        for file in local_files:
            check_readable(Path(file.path))
        raise


def _looks_wrong(stats: TextStats, format: str) -> bool:
    may_have_open_quote = format == "csv" and Finding.LINE_BREAKS in stats.findings
    return stats.corrupt > 0 or may_have_open_quote or Finding.UNDECODED_BYTES in stats.findings


def _examine(file: TextFile, request: ReadRequest, is_misread: bool) -> TextFile:
    """Go through a whole local file, and describe it anew. Raises `JobError` at its first faulty line.

    If Spark found malformed records (`is_misread`) and there are none, then the line ends misled it.
    """
    path = Path(file.path)
    if file.encoding == UTF_8 and not request.options.encoding:
        file = replace(file, encoding=whole_encoding(path, request.habits.encoding))
    with open_text(path, file.encoding) as lines:
        if file.dialect:
            check_records(str(path), lines, file.dialect)
        else:
            check_json(str(path), lines)
    return replace(file, has_odd_line_ends=file.has_odd_line_ends or is_misread)


def _check_parsed(table: TextTable, inputs: InputFiles, request: ReadRequest) -> None:
    """Raise `JobError` for the faults that `_examine` can't place, as in remote files."""
    if table.stats.corrupt:
        # Spark checks only the columns that a query reads, so this selects all.
        record = table.frame.where(f"{CORRUPT} IS NOT NULL").selectExpr("input_file_name() AS file", "*").take(1)[0]
        raise JobError(
            f"{record['file']} has {table.stats.corrupt:,} record(s) that don't fit its columns, "
            f"such as {record[CORRUPT][:200]!r}. Correct them."
        )
    if Finding.UNDECODED_BYTES in table.stats.findings and not inputs.is_local and not request.options.encoding:
        raise JobError(
            f"{inputs.shown} is not all UTF-8. Convert it, or pass --encoding utf-8 to keep its U+FFFD marks."
        )


def _note_encodings(files: Sequence[TextFile], request: ReadRequest) -> None:
    not_unicode = [file for file in files if not file.encoding.startswith("utf")]
    if not_unicode and not request.options.encoding:
        first, *rest = not_unicode
        others = f", like {len(rest):,} more file(s)," if rest else ""
        request.console.note(
            f"{first.path}{others} is not UTF-8, and is read as {first.encoding}. --encoding names another."
        )


def _named_encoding(files: Sequence[TextFile], request: ReadRequest) -> str | None:
    """Return the files' encoding if the user named it, now or in training, and it isn't Unicode.

    A detected one isn't recorded: that these files can be read with it says nothing about later ones.
    """
    for file in files:
        is_named = request.options.encoding or file.encoding == request.habits.encoding
        if is_named and not file.encoding.startswith("utf"):
            return file.encoding
    return None
