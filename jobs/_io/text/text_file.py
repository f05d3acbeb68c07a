"""What the start of a CSV or JSON file shows about it, and the repaired copy that Spark needs of some files."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

from pyspark.sql import SparkSession

from tensorspan.bridge._base.encoding import UTF_8

from ..._base.errors import JobError
from ..compression import read_head
from ..table import ReadRequest
from .dialect import Dialect, detect_dialect
from .encoding import encoding_of, open_text

HEAD_BYTES = 1 << 20
REMOTE_HEAD_LINES = 300


@dataclass(frozen=True)
class TextFile:
    path: Path | str  # a remote file's URI is a string
    encoding: str
    dialect: Dialect | None  # None for JSON
    head: str
    has_odd_line_ends: bool  # Spark can't read line ends of several kinds in one file, or lone carriage returns.

    @property
    def skipped_lines(self) -> int:
        return self.dialect.skipped_lines if self.dialect else 0

    @property
    def needs_copy(self) -> bool:
        return self.encoding != UTF_8 or self.skipped_lines > 0 or self.has_odd_line_ends

    def write_copy(self, target: Path) -> None:
        with open_text(Path(self.path), self.encoding) as lines, target.open("w", encoding=UTF_8, newline="") as copy:
            copy.writelines(itertools.islice(lines, self.skipped_lines, None))


def describe_file(spark: SparkSession, path: Path | str, format: str, request: ReadRequest) -> TextFile:
    """Read the start of a file, for its encoding and, if it is CSV, its dialect."""
    if isinstance(path, Path):
        head = read_head(path, HEAD_BYTES)
        is_cut = len(head) == HEAD_BYTES
    else:
        lines = spark.read.text(path).selectExpr("CAST(value AS BINARY)").take(REMOTE_HEAD_LINES)
        head = b"".join(line + b"\n" for (line,) in lines)
        is_cut = False
    encoding = encoding_of(path, head, request.options.encoding, request.habits.encoding)
    text = head.decode(encoding, "replace").removeprefix("\ufeff")
    if not text.strip():
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    dialect = detect_dialect(str(path), text, is_cut, request) if format == "csv" else None
    start = text[:4096]
    has_lone_returns = "\r" in start[:-1].replace("\r\n", "")
    return TextFile(path, encoding, dialect, start, has_lone_returns)
