"""Read delimited text and JSON files, whatever their encoding and dialect, and report malformed records."""

from __future__ import annotations

import enum
import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from tensorspan.bridge._base.encoding import UTF_8

from ..._base.errors import JobError
from .. import files as local_files
from ..cells.stats import TextStats, compute_text_stats
from ..staging import CORRUPT, ROW_POSITION, InputFiles, literal, quoted, stage
from ..table import ReadRequest
from .dialect import MOST_COLUMNS, SPACES, Dialect, check_records, sniff
from .json_files import FaultyJson, check_json, load_json
from .plain_csv import plain_survey

SPLIT_FROM_BYTES = 32 << 20
END_OF_FILE = "\x1a"  # DOS's end-of-file mark


class Parsing(enum.Enum):
    """How Spark parses CSV. Tasks can split a file only by lines, but a quoted value may hold a line break."""

    WHOLE_FILES = enum.auto()
    LINES = enum.auto()  # if all quotes are known to close on their own lines
    UNQUOTED_LINES = enum.auto()  # Any quote stays in its cell, where `compute_text_stats` finds it.


@dataclass(frozen=True)
class TextFile:
    path: Path | str  # a remote file's URI is a string
    encoding: str
    dialect: Dialect | None  # None for JSON
    head: str
    mixed_line_ends: bool = False

    @property
    def needs_copy(self) -> bool:
        """Return whether Spark needs a repaired copy of this file."""
        skip = self.dialect.skip if self.dialect else 0
        lone_returns = "\r" in self.head[:-1].replace("\r\n", "")
        return self.encoding != "utf-8" or skip > 0 or lone_returns or self.mixed_line_ends


class TextTable(NamedTuple):
    """Text files as read, before their columns get types. `frame` has `r0`, `r1`, ... and, if asked for, `place`.

    `encoding` is the one that the user named, now or for the training data. It is None for Unicode's encodings.
    """

    frame: DataFrame
    names: list[str]
    encoding: str | None
    delimiter: str | None
    survey: TextStats
    numbers_as_text: list[str]  # the keys of JSON numbers that a double would have rounded


def read_text(spark: SparkSession, located: InputFiles, format: str, request: ReadRequest) -> TextTable:
    """Read CSV or JSON files, and check every record. Raises `JobError` for a malformed one."""
    try:
        return _read_text(spark, located, format, request)
    except (PySparkException, Py4JJavaError):
        for file in located.files if located.local else ():
            local_files.check_readable(Path(file))
        raise


def _read_text(spark: SparkSession, located: InputFiles, format: str, request: ReadRequest) -> TextTable:
    """Load and scan the files with the fastest settings, and start over whenever the scan shows that they don't fit."""
    files = [_sniff_file(spark, path, format, request) for path in located.files[: None if located.local else 1]]
    files += [replace(files[0], path=path) for path in located.files[len(files) :]]
    for file in files[:3]:
        if file.dialect and file.dialect.title:
            request.console.note(
                f"skipped {file.dialect.skip} line(s) above the header of {file.path}: {file.dialect.title!r}"
            )
    is_large = not located.local or any(os.path.getsize(file.path) > SPLIT_FROM_BYTES for file in files)
    has_quotes = any('"' in file.head for file in files)
    may_be_plain = is_large
    trims = request.carried is None or any(file.dialect is None or file.dialect.is_padded for file in files)
    while True:
        stats = _quick_survey(spark, located, files, request) if may_be_plain else None
        may_be_plain = stats is not None
        if stats:
            parsing = Parsing.LINES
        else:
            parsing = Parsing.UNQUOTED_LINES if is_large and not has_quotes else Parsing.WHOLE_FILES
        frame, names, numbers_as_text = _load(spark, located, files, parsing, trims, request)
        stats = stats or compute_text_stats(frame, names, request, located.is_small)
        if not trims and (stats.corrupt or "odd edges" in stats.signs):  # Spark ignores a quote after a space.
            trims = True
            continue
        if format == "csv" and parsing is Parsing.UNQUOTED_LINES and "quotes" in stats.signs:
            has_quotes = True
            continue
        if "undecoded" in stats.signs and located.local and not request.options.encoding:
            reencoded = [_with_whole_encoding(file, request) for file in files]
            if reencoded != files:
                files = reencoded
                continue
        if located.local and (
            stats.corrupt or "undecoded" in stats.signs or ("breaks" in stats.signs and format == "csv")
        ):
            for file in files:
                _locate_fault(file)
            # Spark assumes that all of a file's line ends are like the first, so mixed ones make sound records look
            # corrupt.
            if stats.corrupt and not files[0].mixed_line_ends:
                files = [replace(file, mixed_line_ends=True) for file in files]
                continue
        break
    _note_encodings(files, request)
    if stats.corrupt:
        frame, *_ = _load(spark, located, files, parsing, trims, replace(request, needs_order=True))
        text, place = frame.where(f"{CORRUPT} IS NOT NULL").select(CORRUPT, "place").take(1)[0]
        raise JobError(
            f"{place[0]} has {stats.corrupt:,} record(s) that don't fit its columns, "
            f"such as {text[:200]!r}. Correct them."
        )
    if "undecoded" in stats.signs and not located.local and request.options.encoding is None:
        raise JobError(
            f"{located.shown} is not all UTF-8. Convert it, or pass --encoding utf-8 to keep its U+FFFD marks."
        )
    # Don't remember a detected encoding: that these files can be read with it says nothing about later ones.
    named = files if request.options.encoding else [file for file in files if file.encoding == request.habits.encoding]
    encoding = next((file.encoding for file in named if not file.encoding.startswith("utf")), None)
    delimiter = files[0].dialect.delimiter if files[0].dialect else None
    return TextTable(frame.drop(CORRUPT), names, encoding, delimiter, stats, numbers_as_text)


def _quick_survey(
    spark: SparkSession, located: InputFiles, files: Sequence[TextFile], request: ReadRequest
) -> TextStats | None:
    """Compute the statistics with pyarrow. Return None unless the files are plain, unpartitioned and of one dialect."""
    dialect = files[0].dialect
    if dialect is None or not located.local or located.partitions:
        return None
    if any(file.needs_copy or file.dialect != dialect for file in files):
        return None
    return plain_survey(spark, [Path(file.path) for file in files], dialect, request)


def _with_whole_encoding(file: TextFile, request: ReadRequest) -> TextFile:
    """Detect the encoding again from the whole file, if only its head was the reason to assume UTF-8."""
    if file.encoding != UTF_8 or request.options.encoding:
        return file
    return replace(file, encoding=local_files.whole_encoding(Path(file.path), request.habits.encoding))


def _note_encodings(files: Sequence[TextFile], request: ReadRequest) -> None:
    unnamed = [] if request.options.encoding else [file for file in files if not file.encoding.startswith("utf")]
    if unnamed:
        others = f", like {len(unnamed) - 1:,} more file(s)," if len(unnamed) > 1 else ""
        request.console.note(
            f"{unnamed[0].path}{others} is not UTF-8, and is read as {unnamed[0].encoding}. --encoding names another."
        )


def _sniff_file(spark: SparkSession, path: Path | str, format: str, request: ReadRequest) -> TextFile:
    """Detect a file's encoding and, for CSV, its dialect from the start of the file."""
    if isinstance(path, Path):
        head = local_files.read_head(path)
        whole = len(head) < local_files.HEAD_BYTES
    else:
        lines = spark.read.text(path).selectExpr("CAST(value AS BINARY)").take(300)
        head = b"".join(line + b"\n" for (line,) in lines)
        whole = True
    encoding = local_files.encoding_of(path, head, request.options.encoding, request.habits.encoding)
    text = head.decode(encoding, "replace").removeprefix("\ufeff")
    if not text.strip():
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    dialect = (
        sniff(str(path), text, whole, request.options, request.expected, request.habits.delimiter)
        if format == "csv"
        else None
    )
    return TextFile(path, encoding, dialect, text[:4096])


def _load(
    spark: SparkSession,
    located: InputFiles,
    files: Sequence[TextFile],
    parsing: Parsing,
    trims: bool,
    request: ReadRequest,
) -> tuple[DataFrame, list[str], list[str]]:
    """Load CSV or JSON files, and return what `load_json` does. If `trims`, unquoted cells lose surrounding spaces."""
    copies = {file.path: functools.partial(_copy_as_utf8, file) for file in files if file.needs_copy}
    staged = stage(spark, located, request.scratch, copies)
    if files[0].dialect is None:
        try:
            return load_json(staged, files[0].head.lstrip().startswith("["), request)
        except FaultyJson:
            for file in files if located.local else ():
                _locate_fault(_with_whole_encoding(file, request))
            raise
    groups: dict[Dialect, list[str]] = {}
    for file, path in zip(files, staged.paths, strict=True):
        assert file.dialect
        if sorted(file.dialect.names) != sorted(files[0].dialect.names):
            different = sorted(set(file.dialect.names) ^ set(files[0].dialect.names))
            raise JobError(
                f"{file.path} and {files[0].path} have different columns: {different[:10]}. Give files of one table."
            )
        groups.setdefault(file.dialect, []).append(path)
    frames = []
    place = [ROW_POSITION] if request.needs_order else []
    names = list(files[0].dialect.names)
    texts = [*(f"r{index}" for index in range(len(names))), CORRUPT, *map(quoted, sorted(staged.coded_partitions))]
    for dialect, group in groups.items():
        frame = staged.reader().csv(
            group,
            schema=", ".join(f"{column} STRING" for column in texts),
            sep=dialect.delimiter,
            quote="" if parsing is Parsing.UNQUOTED_LINES else '"',
            escape=dialect.escape,
            header=dialect.header,
            multiLine=parsing is Parsing.WHOLE_FILES,
            ignoreLeadingWhiteSpace=trims,
            ignoreTrailingWhiteSpace=trims,
            maxColumns=2 * MOST_COLUMNS,
            mode="PERMISSIVE",
            columnNameOfCorruptRecord=CORRUPT,
        )
        source_indices = range(len(names)) if list(dialect.names) == names else map(dialect.names.index, names)
        partitions = frame.columns[len(names) + 1 :]
        cells = [f"r{index}" for index in source_indices] + [f"CAST({quoted(name)} AS STRING)" for name in partitions]
        frames.append(frame.selectExpr(*(f"{cell} AS r{index}" for index, cell in enumerate(cells)), CORRUPT, *place))
    whole_row = f"concat_ws('', {', '.join(f'r{index}' for index in range(len(names)))})"
    starts_plainly = "ascii(r0) BETWEEN 33 AND 126"  # This cheap test spares most rows the longer one.
    filled = f"{starts_plainly} OR btrim({whole_row}, {literal(SPACES + END_OF_FILE)}) != ''"
    return functools.reduce(lambda a, b: a.union(b), frames).where(filled), names + partitions, []


def _locate_fault(file: TextFile) -> None:
    """Parse a suspicious file on the driver, to raise an error with a line number, which Spark can't give."""
    with local_files.open_text(Path(file.path), file.encoding) as lines:
        if file.dialect:
            check_records(str(file.path), lines, file.dialect)
        else:
            check_json(str(file.path), lines)


def _copy_as_utf8(file: TextFile, target: Path) -> None:
    with (
        local_files.open_text(Path(file.path), file.encoding) as lines,
        target.open("w", encoding="utf-8", newline="") as copy,
    ):
        copy.writelines(itertools.islice(lines, file.dialect.skip if file.dialect else 0, None))
