"""Read delimited text and JSON Lines, as people save them."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyspark.sql import functions as F

from .._base.errors import JobError
from . import files as _files
from .dialect import MOST_COLUMNS, SPACES, Dialect, check_records, sniff
from .staging import PLACE, Located, stage
from .table import Request

SPLIT_FROM_BYTES = 32 << 20
CORRUPT = "tensorspan_corrupt"


@dataclass(frozen=True)
class TextFile:
    path: Any  # a Path, or a remote file's URI
    encoding: str
    dialect: Dialect | None  # None for JSON
    head: str
    mixed_line_ends: bool = False

    @property
    def needs_copy(self) -> bool:
        """Whether Spark can't read it as it is."""
        skip = self.dialect.skip if self.dialect else 0
        lone_returns = "\r" in self.head[:-1].replace("\r\n", "")
        return self.encoding != "utf-8" or skip > 0 or lone_returns or self.mixed_line_ends


def read_text(spark: Any, located: Located, format: str, request: Request) -> tuple[Any, list[str]]:
    """A frame of `r0`, `r1`, ... and `place`, and the columns' names. Every record has been checked."""
    files = [_examined(spark, path, format, request) for path in located.files[: None if located.local else 1]]
    files += [replace(files[0], path=path) for path in located.files[len(files) :]]
    for file in files[:3]:
        if file.dialect and file.dialect.title:
            request.console.say(
                f"note: skipped {file.dialect.skip} line(s) above the header of {file.path}: {file.dialect.title!r}"
            )
        if file.encoding == "cp1252" and not request.options.encoding:
            request.console.say(
                f"note: {file.path} is not UTF-8, and is read as Windows-1252. --encoding names another."
            )
    # Only a file without quotes can be split between tasks, since a quoted value may hold a line break.
    split = not any('"' in file.head for file in files) and (
        not located.local or any(file.path.stat().st_size > SPLIT_FROM_BYTES for file in files)
    )
    while True:
        frame, names = _load(spark, located, files, split, request)
        found = _oddities(frame, len(names))
        if format == "csv" and split and found["quotes"]:
            split = False
            continue
        if found["undecoded"] and located.local and not request.options.encoding:
            again = [
                replace(f, encoding="cp1252") if f.encoding == "utf-8" and not _files.is_utf8(f.path) else f
                for f in files
            ]
            if again != files:
                request.console.say(
                    "note: the data is not all UTF-8, and is read as Windows-1252. --encoding names another."
                )
                files = again
                continue
        if located.local and (found["corrupt"] or found["undecoded"] or (found["breaks"] and format == "csv")):
            for file in files:
                _locate_fault(file)
            # Spark takes a file's first line end for all of them, and so trips over records that are sound.
            if found["corrupt"] and not files[0].mixed_line_ends:
                files = [replace(file, mixed_line_ends=True) for file in files]
                continue
        break
    if found["corrupt"]:
        text, place = frame.where(f"{CORRUPT} IS NOT NULL").select(CORRUPT, "place").first()
        raise JobError(
            f"{place[0]} has {found['corrupt']:,} record(s) that don't fit its columns, "
            f"such as {text[:200]!r}. Correct them."
        )
    if found["undecoded"] and not located.local and request.options.encoding is None:
        raise JobError(
            f"{located.shown} is not all UTF-8. Convert it, or pass --encoding utf-8 to keep its U+FFFD marks."
        )
    return frame.drop(CORRUPT), names


def _examined(spark: Any, path: Any, format: str, request: Request) -> TextFile:
    if isinstance(path, Path):
        head = _files.read_head(path)
        whole = len(head) < _files.HEAD_BYTES
    else:
        lines = spark.read.text(path).selectExpr("CAST(value AS BINARY)").take(300)
        head, whole = b"".join(line + b"\n" for (line,) in lines), True
    encoding = _files.encoding_of(head, request.options.encoding)
    text = head.decode(encoding, "replace").removeprefix("\ufeff")
    if not text.strip():
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    dialect = sniff(str(path), text, whole, request.options, request.expected) if format == "csv" else None
    return TextFile(path, encoding, dialect, text[:4096])


def _load(
    spark: Any, located: Located, files: Sequence[TextFile], split: bool, request: Request
) -> tuple[Any, list[str]]:
    copies = {file.path: functools.partial(_copy_as_utf8, file) for file in files if file.needs_copy}
    reader, paths = stage(spark, located, request.scratch, copies)
    if files[0].dialect is None:
        return _load_json(reader, paths, files[0].head.lstrip().startswith("["))
    groups: dict[Any, list[str]] = {}
    for file, path in zip(files, paths, strict=True):
        assert file.dialect
        if sorted(file.dialect.names) != sorted(files[0].dialect.names):
            odd = sorted(set(file.dialect.names) ^ set(files[0].dialect.names))
            raise JobError(
                f"{file.path} and {files[0].path} have different columns: {odd[:10]}. Give files of one table."
            )
        groups.setdefault(file.dialect, []).append(path)
    frames, names = [], list(files[0].dialect.names)
    for dialect, group in groups.items():
        frame = reader.csv(
            group,
            schema=", ".join(f"r{index} STRING" for index in range(len(names))) + f", {CORRUPT} STRING",
            sep=dialect.delimiter,
            quote="" if split else '"',
            escape=dialect.escape,
            header=dialect.header,
            multiLine=not split,
            ignoreLeadingWhiteSpace=True,
            ignoreTrailingWhiteSpace=True,
            maxColumns=2 * MOST_COLUMNS,
            mode="PERMISSIVE",
            columnNameOfCorruptRecord=CORRUPT,
        )
        own = range(len(names)) if list(dialect.names) == names else map(dialect.names.index, names)
        partitions = frame.columns[len(names) + 1 :]
        cells = [F.col(f"r{index}") for index in own] + [frame[_quoted(name)].cast("string") for name in partitions]
        frames.append(frame.select(*(c.alias(f"r{i}") for i, c in enumerate(cells)), CORRUPT, F.expr(PLACE)))
    filled = F.btrim(F.concat_ws("", *(f"r{index}" for index in range(len(names)))), F.lit(SPACES + "\x1a")) != ""
    return functools.reduce(lambda a, b: a.union(b), frames).where(filled), names + partitions


def _load_json(reader: Any, paths: list[str], one_array: bool) -> tuple[Any, list[str]]:
    frame = reader.json(paths, multiLine=one_array, columnNameOfCorruptRecord=CORRUPT, mode="PERMISSIVE")
    names = [name for name in frame.columns if name != CORRUPT]
    if not names:
        raise JobError(f"{paths[0]} has no JSON records. Write one object a line, or one array of objects.")
    corrupt = F.col(CORRUPT) if CORRUPT in frame.columns else F.lit(None).cast("string")
    cells = (frame[_quoted(name)].alias(f"r{index}") for index, name in enumerate(names))
    return frame.select(*cells, corrupt.alias(CORRUPT), F.expr(PLACE)), names


def _oddities(frame: Any, count: int) -> dict[str, int]:
    """Counts of suspicious records. It reads every column, since Spark checks only those that it reads."""
    texts = [name for name, type in frame.dtypes[:count] if type == "string"]
    joined = frame.selectExpr(f"concat_ws('', {', '.join(texts or ['NULL'])}) AS text", CORRUPT, "r0 IS NULL AS first")
    tests = {
        "corrupt": f"{CORRUPT} IS NOT NULL",
        "quotes": "contains(text, '\"')",
        "breaks": "contains(text, '\\n')",
        # A regular expression sees the text decoded, with this character for any bad byte.
        "undecoded": "text RLIKE '\ufffd'",
        "first": "first",
    }
    return dict(joined.selectExpr(*(f"count_if({test}) AS {name}" for name, test in tests.items())).first().asDict())


def _locate_fault(file: TextFile) -> None:
    """Spark knows no line numbers, so a suspicious file is read once more, here."""
    with _files.open_text(file.path, file.encoding) as lines:
        if file.dialect:
            check_records(str(file.path), lines, file.dialect)
            return
        for number, line in enumerate(() if file.head.lstrip().startswith("[") else lines, 1):
            try:
                if line.strip() and not isinstance(json.loads(line), dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                raise JobError(
                    f"line {number} of {file.path} is not a JSON record: {error}. Correct that line."
                ) from None


def _copy_as_utf8(file: TextFile, target: Path) -> None:
    with _files.open_text(file.path, file.encoding) as lines, target.open("w", encoding="utf-8", newline="") as copy:
        copy.writelines(itertools.islice(lines, file.dialect.skip if file.dialect else 0, None))


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
