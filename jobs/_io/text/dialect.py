"""Detect a delimited file's dialect from its first megabyte, without Spark."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.errors import JobError
from ..._config.settings import Data
from ..formulas import without_guard

DELIMITERS = ",;\t|"
SPACES = " \t\u00a0"
MOST_COLUMNS = 20_000
MOST_CELL = 16 << 20
NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?")


class Record(NamedTuple):
    line: int  # the line on which the record starts, counted from 1
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written. Files with equal dialects can be read in one call of Spark's reader."""

    delimiter: str
    escape: str  # the character that escapes a quote inside a quoted value
    header: bool
    names: tuple[str, ...]
    skip: int = field(compare=False)  # the number of lines above the header, or above the data if there is none
    title: str = field(compare=False, default="")
    is_padded: bool = field(compare=False, default=False)  # whether spaces surround delimiters, as in "a, b"


def records(lines: Iterable[str], delimiter: str, escape: str, first_line: int = 1) -> Iterator[Record]:
    """Parse lines into records with trimmed cells, and skip the blank ones."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    limit = csv.field_size_limit(MOST_CELL)
    try:
        for cells in parse(remembered(), delimiter, escape):
            if any(cells := [cell.strip(SPACES) for cell in cells]):
                yield Record(first_line, cells, "".join(taken))
            first_line += len(taken)
            taken.clear()
    finally:
        csv.field_size_limit(limit)


def parse(lines: Iterable[str], delimiter: str, escape: str, strict: bool = False) -> Iterator[list[str]]:
    escapechar = None if escape == '"' else escape
    return csv.reader(lines, delimiter=delimiter, escapechar=escapechar, skipinitialspace=True, strict=strict)


def sniff(file: str, head: str, whole: bool, options: Data, expected: Collection[str], usual: str | None) -> Dialect:
    """Detect a file's delimiter, escape character and header from `head`, which is all of its text if `whole`.

    `expected` has names that the header should hold, such as the label's. If several delimiters fit equally well, the
    `usual` one wins.
    """
    if "\0" in head:
        raise JobError(f"{file} has NUL characters, so it is not text. Remove them, or name its --encoding.")
    lines = io.StringIO(head, None).readlines()
    if not whole and len(lines) < 3:
        raise JobError(f"{file} has fewer than two lines in its first MiB. Check that it is a table.")
    skip = options.skip_rows or 0
    lines = lines[skip : None if whole else -1]
    delimiters = options.delimiter or DELIMITERS
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's "sep=;" line
        delimiters = options.delimiter or stated[1]
        lines = lines[1:]
        skip = skip + 1
    # Spark's own writer escapes quotes with a backslash.
    escape = (
        "\\" if re.search(r'\\"[^,;\t|\r\n"]', head) and not re.search(r'[^,;\t|\n\\]""[^,;\t|\r\n]', head) else '"'
    )
    parsed = {d: list(itertools.islice(records(lines, d, escape, skip + 1), 200)) for d in delimiters}
    if not all(parsed.values()):
        raise JobError(f"{file} is empty. Give data with a row for each example.")

    def score(delimiter: str) -> tuple[bool, bool, float, bool]:
        rows = parsed[delimiter]
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        named = any(len(row.cells) > 1 and not set(expected).isdisjoint(row.cells) for row in rows[:30])
        return named, width > 1, count / len(rows), delimiter == usual

    best, *others = sorted(delimiters, key=score, reverse=True)
    if others and score(best) == score(others[0]) and score(best)[1]:
        raise JobError(f"both {best!r} and {others[0]!r} split {file} evenly. Say which is meant, with --delimiter.")
    return _with_header(file, parsed[best], best, escape, skip, options, expected)


def _with_header(
    file: str, rows: list[Record], delimiter: str, escape: str, skip: int, options: Data, expected: Collection[str]
) -> Dialect:
    """Find the header among the first records, or decide that there is none, and return the finished dialect."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    wide_enough = (row for row in rows[:30] if len(row.cells) > 1 or width == 1)
    first = next((row for row in wide_enough if not set(expected).isdisjoint(row.cells)), None)
    header = options.header
    if header is None and expected and all(re.fullmatch(r"_c\d+", name) for name in expected):
        header = first is not None
    if options.skip_rows is not None or header is False:
        first = rows[0]
    elif first is None:
        full = (row for row in rows if len(row.cells) == width and 2 * sum(map(bool, row.cells)) > width)
        first = next(full, rows[0])
        header = not any(map(NUMBER.fullmatch, first.cells)) if header is None else header
        first = first if header else rows[0]
    header = header is not False
    above = rows[: rows.index(first)]
    if any(len(row.cells) == width > 2 and all(row.cells) for row in above):
        raise JobError(
            f"line {first.line} of {file} looks like the header, but full rows stand above it. "
            f"Pass --skip-rows {first.line - 1} to start there, or --skip-rows 0 to start at the top."
        )
    if len(first.cells) > MOST_COLUMNS:
        raise JobError(f"{file} has {len(first.cells):,} columns, and the limit is {MOST_COLUMNS:,}.")
    cells = (cell if cell in expected else without_guard(cell) for cell in first.cells)
    names = tuple((header and cell) or f"_c{index}" for index, cell in enumerate(cells))
    title = above[0].text.strip()[:60] if above else ""
    is_padded = f"{delimiter} " in first.text or f" {delimiter}" in first.text
    return Dialect(delimiter, escape, header, names, first.line - 1, title, is_padded)


def check_records(file: str, lines: Iterable[str], dialect: Dialect) -> None:
    """Raise `JobError` at the first record with the wrong number of fields, or with a quote that is never closed."""
    rest = itertools.islice(lines, dialect.skip, None)
    line = dialect.skip + 1
    try:
        for line, cells, text in records(rest, dialect.delimiter, dialect.escape, dialect.skip + 1):
            if text.count("\n") > 1 or text.count('"') % 2:
                tight = re.sub(rf'" +(?={re.escape(dialect.delimiter)}|$)', '"', text, flags=re.MULTILINE)
                list(parse(io.StringIO(tight), dialect.delimiter, dialect.escape, strict=True))
            if len(cells) != len(dialect.names):
                raise JobError(
                    f"line {line} of {file} has {len(cells)} field{'s' * (len(cells) > 1)}, and the "
                    f"{'header' if dialect.header else 'first row'} has {len(dialect.names)}: {text.strip()[:200]!r}\n"
                    f"Correct or remove that line. A value that holds {dialect.delimiter!r} needs quotes."
                )
    except csv.Error:
        raise JobError(
            f"at or after line {line} of {file}, a quote opens and is not properly closed. Correct it; "
            'inside a quoted value, a quote is written twice ("").'
        ) from None
