"""JSON Lines and JSON arrays.

Spark reads the first value of a line, or of a whole file, and drops whatever follows it in silence. So the texts are
also checked to be one value each.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from pyspark.sql import DataFrame, DataFrameReader
from pyspark.sql import functions as F

from .._base.errors import JobError
from .staging import CORRUPT, PLACE, quoted

# Spark's reader takes NaN and Infinity as numbers, and its function for an array's length doesn't.
PLAIN_TEXT = r"regexp_replace(regexp_replace(value, '^\uFEFF', ''), 'NaN|[+-]?(Infinity|INF)', '0')"
IS_BLANK = rf"{PLAIN_TEXT} RLIKE '^\\s*$'"
IS_ONE_VALUE = f"json_array_length(concat('[', {PLAIN_TEXT}, ']')) <=> 1"


def load_json(reader: DataFrameReader, paths: list[str], starts_with_array: bool) -> tuple[DataFrame, list[str]]:
    """As `read_text` gives, with the column `CORRUPT` too."""
    one_array_a_file = starts_with_array and _faulty(reader, paths, whole_files=True).isEmpty()
    frame = reader.json(paths, multiLine=one_array_a_file, columnNameOfCorruptRecord=CORRUPT, mode="PERMISSIVE")
    names = [name for name in frame.columns if name != CORRUPT]
    faulty = [] if one_array_a_file else _faulty(reader, paths, whole_files=False).take(1)
    for text, path in faulty:
        raise FaultyJson(f"{path} has a line that is not one JSON record: {text[:200]!r}. Correct it.")
    if not names:
        raise JobError(f"{paths[0]} has no JSON records. Write one object a line, or one array of objects.")
    corrupt = F.col(CORRUPT) if CORRUPT in frame.columns else F.lit(None).cast("string")
    cells = (frame[quoted(name)].alias(f"r{index}") for index, name in enumerate(names))
    return frame.select(*cells, corrupt.alias(CORRUPT), F.expr(PLACE)), names


class FaultyJson(JobError):
    """Spark knows no line numbers, so for a local file `check_json` can say more."""


def check_json(file: str, lines: Iterable[str]) -> None:
    """Raise at the first fault. A file whose first line is a lone start of an array is taken as a whole."""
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


def _faulty(reader: DataFrameReader, paths: list[str], whole_files: bool) -> DataFrame:
    texts = reader.text(paths, wholetext=whole_files).select("value", "_metadata.file_path")
    return texts.where(f"NOT ({IS_BLANK} OR {IS_ONE_VALUE})")
