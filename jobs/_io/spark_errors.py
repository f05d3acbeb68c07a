"""Extract the failing expression from a Spark error, and suggest what the job's user can do about the error."""

from __future__ import annotations

import re

# Advice, by a pattern for the error's text. The first pattern that matches applies.
FIXES = {
    "FILE_NOT_EXIST|FileNotFoundException": (
        "The file went away after Spark had listed it. Run the job again when nothing writes there, "
        "and read a DataFrame anew."
    ),
    "PARQUET_COLUMN_DATA_TYPE_MISMATCH|SchemaColumnConvertNotSupported": (
        "Write that column with one type in all files, or give the job their path, so that it widens numbers."
    ),
    "FAILED_READ_FILE|CANNOT_READ_FILE|error while reading file": (
        "If that file is cut short or damaged, fetch it again, or move it out of the data."
    ),
    "PARQUET_TYPE_ILLEGAL|PARQUET_TYPE_NOT_SUPPORTED|UNSUPPORTED_TIME_TYPE": (
        "Write the column of that type as text or as plain numbers, or leave it out of the data."
    ),
    "TABLE_OR_VIEW_NOT_FOUND": (
        "Write it as DATABASE.NAME. If it is in another metastore, set SPARK_CONF_DIR to a folder that configures it."
    ),
    "PARSE_SYNTAX_ERROR|UNRESOLVED_COLUMN": "Correct the query. A name with spaces, dots or dashes needs `backticks`.",
    "PATH_NOT_FOUND": "Check the path.",
    r"No FileSystem for scheme|Class org\.apache\.hadoop\.fs\.\S+ not found": (
        "Check the path's scheme, or add its Hadoop connector with spark.jars.packages."
    ),
}
QUERY_CONTEXT = re.compile(r"^== (?:SQL|DataFrame)\b.*==\n((?:.+\n?)+)", re.MULTILINE)


def fix_for(text: str) -> str | None:
    """Return the advice for the full text of a Spark error, or None if there is none."""
    return next((fix for pattern, fix in FIXES.items() if re.search(pattern, text)), None)


def failed_expression(text: str) -> str | None:
    """Return the SQL that a Spark error marks, or the line of Python that built the failing column, or None."""
    context = QUERY_CONTEXT.search(text)
    if context is None:
        return None
    lines = context[1].partition("\tat ")[0].splitlines()
    return " ".join(line.strip() for line in lines if line.strip(" ^-"))[:300]
