"""Read JSON Lines and JSON arrays.

Spark reads the first value of a line, or of a whole file, and silently drops whatever follows it. So this module also
checks that each line or file holds exactly one value.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence

from pyspark.sql import DataFrame, DataFrameReader
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..._base.errors import JobError
from ..cells.stats import compute_stats
from ..cells.typed_columns import TextTable
from ..columns import check_same_columns
from ..sql import CORRUPT, ROW_POSITION, quoted
from ..staging import StagedFiles, with_text_fields
from ..table import ReadRequest
from .text_file import TextFile

FEW_ROWS = 10

# Spark's reader accepts NaN and Infinity as numbers, but `json_array_length` doesn't, so they are replaced by 0.
PLAIN_TEXT = r"regexp_replace(regexp_replace(value, '^\uFEFF', ''), 'NaN|[+-]?(Infinity|INF)', '0')"
IS_BLANK = rf"{PLAIN_TEXT} RLIKE '^\\s*$'"
IS_ONE_VALUE = f"json_array_length(concat('[', {PLAIN_TEXT}, ']')) <=> 1"


def parse_json(staged: StagedFiles, files: Sequence[TextFile], request: ReadRequest) -> TextTable:
    """Parse and scan JSON files. The table has a column for each key of the records."""
    starts_with_array = files[0].head.lstrip().startswith("[")
    one_array_a_file = starts_with_array and _faulty_texts(staged, whole_files=True).isEmpty()
    if not one_array_a_file and (line := _faulty_texts(staged, whole_files=False).first()):
        raise FaultyJson(f"{line.file_path} has a line that is not one JSON record: {line.value[:200]!r}. Correct it.")

    def read(reader: DataFrameReader) -> DataFrame:
        return reader.json(
            staged.paths, multiLine=one_array_a_file, columnNameOfCorruptRecord=CORRUPT, mode="PERMISSIVE"
        )

    frame = staged.load(read)
    names = [name for name in frame.columns if name != CORRUPT]
    if not names:
        raise JobError(f"{staged.paths[0]} has no JSON records. Write one object a line, or one array of objects.")
    fields = [field for field in frame.schema if field.name != CORRUPT and field.name not in request.options.drop]
    coerced = _possibly_coerced_fields(frame, fields, request)
    for field in coerced:
        if field.dataType == T.StringType():
            _check_not_mixed(field.name, lambda schema: read(staged.reader().schema(schema)))
    numbers_as_text = [field.name for field in coerced if field.dataType == T.DoubleType()]
    if numbers_as_text:
        frame = read(staged.reader().schema(with_text_fields(frame.schema, numbers_as_text)))
    corrupt = F.col(CORRUPT) if CORRUPT in frame.columns else F.lit(None).cast("string")
    cells = (frame[quoted(name)].alias(f"r{index}") for index, name in enumerate(names))
    frame = frame.select(*cells, corrupt.alias(CORRUPT), F.expr(ROW_POSITION))
    stats = compute_stats(frame, names, request, staged.inputs.is_small)
    return TextTable(frame, names, stats, numbers_as_text=numbers_as_text)


def _possibly_coerced_fields(
    frame: DataFrame, fields: Sequence[T.StructField], request: ReadRequest
) -> list[T.StructField]:
    """Return the fields whose values Spark may have coerced. The same pass checks that the files' keys agree.

    Where one key has values of several types, Spark turns lists into text, and long whole numbers into doubles.
    """
    # A model reads numbers beyond the range of a long as doubles anyway.
    largest = sys.float_info.max if request.carried else 2.0**63
    is_suspect = []
    for field in fields:
        column = frame[quoted(field.name)]
        if field.dataType == T.StringType():
            is_suspect.append(column.rlike(r"^[\[{]"))
        elif field.dataType == T.DoubleType():
            is_suspect.append(F.abs(column).between(2.0**53, largest))
        else:
            is_suspect.append(F.lit(False))
    value_counts = F.array(*(F.count(frame[quoted(field.name)]) for field in fields))
    suspect_counts = F.array(*map(F.count_if, is_suspect))
    files = frame.groupBy("_metadata.file_path").agg(F.count("*"), value_counts, suspect_counts).collect()

    # A record may omit a key. But if every record of one file has a key, another file doesn't lack it by chance.
    value_counts_by_file = {}
    in_every_record: set[int] = set()
    for path, rows, counts, _ in sorted(files):
        if rows >= FEW_ROWS:
            value_counts_by_file[path] = counts
            in_every_record.update(index for index, count in enumerate(counts) if count == rows)
    keys = {
        path: [fields[index].name for index in in_every_record if counts[index]]
        for path, counts in value_counts_by_file.items()
    }
    check_same_columns(keys, request)
    return [field for index, field in enumerate(fields) if any(suspects[index] for *_, suspects in files)]


def _check_not_mixed(name: str, read: Callable[[T.StructType], DataFrame]) -> None:
    """Raise `JobError` if a key that Spark read as text holds a list or an object in any record."""
    nested = {"a list": T.ArrayType(T.StringType()), "an object": T.MapType(T.StringType(), T.StringType())}
    for what, type in nested.items():
        frame = read(T.StructType([T.StructField(name, type)]))
        record = frame.where(frame[quoted(name)].isNotNull()).select("_metadata.file_path").first()
        if record:
            raise JobError(
                f"the key {name!r} is {what} in some records of {record.file_path}, and something else in others. "
                "Write it in one way, or --drop it."
            )


class FaultyJson(JobError):
    """A line is not one JSON record. Spark has no line numbers, so `check_json` can say more about a local file."""


def check_json(file: str, lines: Iterable[str]) -> None:
    """Raise `JobError` at the first invalid line. From a line that opens an array, the rest is parsed as one value."""
    lines = iter(lines)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and line.lstrip().startswith("["):
                _check_array(file, number, line + "".join(lines))
                return
            raise _fault(file, number, error) from None
        except RecursionError:
            raise JobError(f"line {number} of {file} is nested too deeply. Correct that line.") from None
        records = value if isinstance(value, list) else [value]
        if not all(isinstance(record, dict) for record in records):
            raise JobError(f"line {number} of {file} is not a JSON record: it is not an object. Correct that line.")


def _check_array(file: str, first_line: int, text: str) -> None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise _fault(file, first_line + error.lineno - 1, error) from None


def _fault(file: str, line: int, error: json.JSONDecodeError) -> JobError:
    if error.msg == "Extra data":
        return JobError(
            f"line {line} of {file} goes on after the end of a JSON value, at column {error.colno}. "
            "Write one object a line, or one array of objects."
        )
    return JobError(f"line {line} of {file} is not a JSON record: {error.msg}, at column {error.colno}. Correct it.")


def _faulty_texts(staged: StagedFiles, whole_files: bool) -> DataFrame:
    """Return the text and the path of each line, or whole file, that is neither blank nor exactly one JSON value."""
    texts = staged.reader().text(staged.paths, wholetext=whole_files).select("value", "_metadata.file_path")
    return texts.where(f"NOT ({IS_BLANK} OR {IS_ONE_VALUE})")
