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
from ..columns import check_same_columns
from ..staging import CORRUPT, ROW_POSITION, StagedFiles, quoted
from ..table import ReadRequest

FEW_ROWS = 10

# Spark's reader accepts NaN and Infinity as numbers, but `json_array_length` doesn't, so they are replaced by 0.
PLAIN_TEXT = r"regexp_replace(regexp_replace(value, '^\uFEFF', ''), 'NaN|[+-]?(Infinity|INF)', '0')"
IS_BLANK = rf"{PLAIN_TEXT} RLIKE '^\\s*$'"
IS_ONE_VALUE = f"json_array_length(concat('[', {PLAIN_TEXT}, ']')) <=> 1"


def load_json(
    staged: StagedFiles, starts_with_array: bool, request: ReadRequest
) -> tuple[DataFrame, list[str], list[str]]:
    """Load JSON files, and return the frame, the records' keys, and the keys whose numbers are kept as text.

    The frame has `r0`, `r1`, ... for the keys, and `CORRUPT` and `place`.
    """
    one_array_a_file = starts_with_array and _faulty(staged, whole_files=True).isEmpty()
    for text, path in () if one_array_a_file else _faulty(staged, whole_files=False).take(1):
        raise FaultyJson(f"{path} has a line that is not one JSON record: {text[:200]!r}. Correct it.")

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
    if as_text := [field for field in coerced if field.dataType == T.DoubleType()]:
        retyped = [T.StructField(field.name, T.StringType()) if field in as_text else field for field in frame.schema]
        frame = read(staged.reader().schema(T.StructType(retyped)))
    corrupt = F.col(CORRUPT) if CORRUPT in frame.columns else F.lit(None).cast("string")
    cells = (frame[quoted(name)].alias(f"r{index}") for index, name in enumerate(names))
    return frame.select(*cells, corrupt.alias(CORRUPT), F.expr(ROW_POSITION)), names, [field.name for field in as_text]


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
    constant = {
        index for _, rows, counts, _ in files for index, count in enumerate(counts) if count == rows >= FEW_ROWS
    }
    keys = {
        path: [fields[index].name for index in constant if counts[index]]
        for path, rows, counts, _ in sorted(files)
        if rows >= FEW_ROWS
    }
    check_same_columns(keys, request)
    return [field for index, field in enumerate(fields) if any(marks[index] for *_, marks in files)]


def _check_not_mixed(name: str, read: Callable[[T.StructType], DataFrame]) -> None:
    """Raise `JobError` if a key that Spark read as text holds a list or an object in any record."""
    nested = {"a list": T.ArrayType(T.StringType()), "an object": T.MapType(T.StringType(), T.StringType())}
    for what, type in nested.items():
        frame = read(T.StructType([T.StructField(name, type)]))
        for (path,) in frame.where(frame[quoted(name)].isNotNull()).select("_metadata.file_path").take(1):
            raise JobError(
                f"the key {name!r} is {what} in some records of {path}, and something else in others. "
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
        if not all(isinstance(record, dict) for record in (value if isinstance(value, list) else [value])):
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


def _faulty(staged: StagedFiles, whole_files: bool) -> DataFrame:
    """Return the text and the path of each line, or whole file, that is neither blank nor exactly one JSON value."""
    texts = staged.reader().text(staged.paths, wholetext=whole_files).select("value", "_metadata.file_path")
    return texts.where(f"NOT ({IS_BLANK} OR {IS_ONE_VALUE})")
