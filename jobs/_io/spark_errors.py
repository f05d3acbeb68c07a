"""Turn a Spark error into a `JobError` with its cause, the expression that failed, and what the user can do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from tensorspan.bridge._base.ship import executor_errors

from .._base.errors import JobError

SHIP_ADVICE = (
    "Install 'tensorspan[train]' and pandas in the executors' Python, or ship an environment with --archives and "
    "name its Python in spark.pyspark.python."
)
# Advice, by a pattern for the error's text. The first pattern that matches applies.
ADVICE = {
    "ModuleNotFoundError|PACKAGE_NOT_INSTALLED": SHIP_ADVICE,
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


@contextlib.contextmanager
def as_job_errors() -> Iterator[None]:
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        with executor_errors():
            yield
    except (PySparkException, Py4JJavaError) as error:
        raise JobError(_explained(error)) from error


def _explained(error: BaseException) -> str:
    """Describe a Spark error: its cause, the expression that failed if Spark names it, and advice if we have any."""
    text = str(error)
    lines = [f"Spark stopped: {first_line(error)}"]
    if expression := _failed_expression(text):
        lines.append(f"Where: {expression}")
    fitting = [advice for pattern, advice in ADVICE.items() if re.search(pattern, text)]
    return "\n".join(lines + fitting[:1])


def first_line(error: BaseException) -> str:
    """Return the most informative line of a Spark error, with the root cause if the stack trace has another."""
    text = str(error)
    match = (
        re.search(r"\[(?:FAILED_READ_FILE|CANNOT_READ_FILE)[A-Z_.]*\].*", text)
        or re.search(r"^\w+Error: .*", text, re.MULTILINE)
        or re.search(r"\[[A-Z_.]{6,}\].*", text)
        or re.search(r"^: (.*)", text, re.MULTILINE)
    )
    line = match[0].removeprefix(": ") if match else text.strip().partition("\n")[0]
    if line.endswith(":"):  # The details follow on the next lines.
        line = " ".join(text[text.index(line) :].partition("\n\tat ")[0].split())
    stack = f"{text}\n{getattr(error, '_stackTrace', None) or ''}"
    causes = re.findall(r"^Caused by: [\w.$]+: (.+)", stack, re.MULTILINE)
    if causes and causes[-1] not in line and line not in causes[-1]:
        line = f"{line[:400]} The cause: {causes[-1]}"
    return re.sub(r" ?SQLSTATE: \w+", "", line)[:900]


def _failed_expression(text: str) -> str | None:
    """Return the SQL that a Spark error marks, or the line of Python that built the failing column, or None."""
    context = QUERY_CONTEXT.search(text)
    if context is None:
        return None
    lines = context[1].partition("\tat ")[0].splitlines()
    return " ".join(line.strip() for line in lines if line.strip(" ^-"))[:300]
