"""Look at delimited text with Python's `csv`: detect its dialect from its start, and find a faulty record's line."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from ..._base.errors import JobError
from ..cells.kinds import NUMBERS, SPACES, classify
from ..formulas import without_guard
from ..table import ReadRequest

DELIMITERS = ",;\t|"
MAX_COLUMNS = 20_000
MAX_CELL_LENGTH = 16 << 20
SAMPLE_RECORDS = 200
HEADER_WITHIN_RECORDS = 30


class Record(NamedTuple):
    line: int  # the line on which the record starts, counted from 1
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written. Files with equal dialects can be read in one call of Spark's reader."""

    delimiter: str
    escape: str  # the character that escapes a quote inside a quoted value
    has_header: bool
    names: tuple[str, ...]
    skipped_lines: int = field(compare=False)  # those above the header, or above the data if there is none
    title: str = field(compare=False)
    is_padded: bool = field(compare=False)  # whether spaces surround delimiters, as in "a, b"


def detect_dialect(file: str, head: str, is_cut: bool, request: ReadRequest) -> Dialect:
    """Detect a file's delimiter, escape character and header from `head`, whose last line is incomplete if `is_cut`."""
    if "\0" in head:
        raise JobError(f"{file} has NUL characters, so it is not text. Remove them, or name its --encoding.")
    lines = io.StringIO(head, newline=None).readlines()
    if is_cut:
        lines = lines[:-1]
        if len(lines) < 2:
            raise JobError(f"{file} has fewer than two lines in its first MiB. Check that it is a table.")
    skipped = request.options.skip_rows or 0
    candidates = DELIMITERS
    if excel_hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[skipped : skipped + 1])):
        candidates = excel_hint[1]
        skipped += 1
    escape = _escape_character(head)
    samples = {
        delimiter: list(itertools.islice(_records(lines, skipped, delimiter, escape), SAMPLE_RECORDS))
        for delimiter in request.options.delimiter or candidates
    }
    if not all(samples.values()):
        raise JobError(f"{file} is empty. Give data with a row for each example.")

    delimiter = _best_delimiter(file, samples, request)
    first, has_header = _first_record(file, samples[delimiter], request)
    if len(first.cells) > MAX_COLUMNS:
        raise JobError(f"{file} has {len(first.cells):,} columns, and the limit is {MAX_COLUMNS:,}.")
    names = []
    for position, cell in enumerate(first.cells):
        name = cell if cell in request.expected else without_guard(cell)
        names.append(name if has_header and name else f"_c{position}")
    top = samples[delimiter][0]
    title = "" if top is first else top.text.strip()[:60]
    is_padded = f"{delimiter} " in first.text or f" {delimiter}" in first.text
    return Dialect(delimiter, escape, has_header, tuple(names), first.line - 1, title, is_padded)


def _escape_character(head: str) -> str:
    """Tell quotes that are escaped with a backslash, as Spark's own writer does, from doubled ones."""
    has_backslashed = re.search(r'\\"[^,;\t|\r\n"]', head)
    return "\\" if has_backslashed and not re.search(r'[^,;\t|\n\\]""[^,;\t|\r\n]', head) else '"'


def _best_delimiter(file: str, samples: Mapping[str, Sequence[Record]], request: ReadRequest) -> str:
    """Choose the delimiter whose records fit best. A tie goes to the training data's, or else raises `JobError`."""

    def score(delimiter: str) -> tuple[bool, bool, float, bool]:
        records = samples[delimiter]
        width, count = Counter(len(record.cells) for record in records).most_common(1)[0]
        shows_header = _expected_header(records, request.expected, min_cells=2) is not None
        return shows_header, width > 1, count / len(records), delimiter == request.habits.delimiter

    best, *others = sorted(samples, key=score, reverse=True)
    splits_lines = score(best)[1]
    if splits_lines and others and score(best) == score(others[0]):
        raise JobError(f"both {best!r} and {others[0]!r} split {file} evenly. Say which is meant, with --delimiter.")
    return best


def _first_record(file: str, records: Sequence[Record], request: ReadRequest) -> tuple[Record, bool]:
    """Return the record with which the table starts, below any title, and whether that record is a header."""
    width = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    header = _expected_header(records, request.expected, min_cells=min(width, 2))
    has_header = request.options.header
    if has_header is None and request.expected and all(re.fullmatch(r"_c\d+", name) for name in request.expected):
        has_header = header is not None
    if request.options.skip_rows is not None or has_header is False:
        return records[0], has_header is not False

    if header is None:  # The header can only be the first record that is mostly filled, if that holds no number.
        filled = (record for record in records if len(record.cells) == width < 2 * sum(map(bool, record.cells)))
        header = next(filled, records[0])
        kinds, _, _ = classify(pa.array(header.cells))
        if has_header is None and (kinds & NUMBERS.value).any():
            return records[0], False
    above = records[: records.index(header)]
    if width > 2 and any(len(record.cells) == width and all(record.cells) for record in above):
        raise JobError(
            f"line {header.line} of {file} looks like the header, but full rows stand above it. "
            f"Pass --skip-rows {header.line - 1} to start there, or --skip-rows 0 to start at the top."
        )
    return header, True


def _expected_header(records: Sequence[Record], expected: Collection[str], min_cells: int) -> Record | None:
    """Return the first record near the top that holds one of the `expected` names, such as the label's."""
    for record in records[:HEADER_WITHIN_RECORDS]:
        if len(record.cells) >= min_cells and not set(expected).isdisjoint(record.cells):
            return record
    return None


def check_records(file: str, lines: Iterable[str], dialect: Dialect) -> None:
    """Raise `JobError` at the first record with the wrong number of fields, or with a quote that is never closed."""
    line = dialect.skipped_lines + 1
    try:
        for line, cells, text in _records(lines, dialect.skipped_lines, dialect.delimiter, dialect.escape):
            if text.count("\n") > 1 or text.count('"') % 2:
                # The strict reader raises for a stray quote, but also for harmless spaces after a closing one.
                unpadded = re.sub(rf'" +(?={re.escape(dialect.delimiter)}|$)', '"', text, flags=re.MULTILINE)
                list(_reader(io.StringIO(unpadded), dialect.delimiter, dialect.escape, strict=True))
            if len(cells) != len(dialect.names):
                fields = "1 field" if len(cells) == 1 else f"{len(cells)} fields"
                first = "header" if dialect.has_header else "first row"
                raise JobError(
                    f"line {line} of {file} has {fields}, and the {first} has {len(dialect.names)}: "
                    f"{text.strip()[:200]!r}\n"
                    f"Correct or remove that line. A value that holds {dialect.delimiter!r} needs quotes."
                )
    except csv.Error:
        raise JobError(
            f"at or after line {line} of {file}, a quote opens and is not properly closed. Correct it; "
            'inside a quoted value, a quote is written twice ("").'
        ) from None


def _records(lines: Iterable[str], skipped: int, delimiter: str, escape: str) -> Iterator[Record]:
    """Parse the lines after the `skipped` ones into records with trimmed cells, and leave out the blank ones."""
    to_parse, to_show = itertools.tee(itertools.islice(lines, skipped, None))
    reader = _reader(to_parse, delimiter, escape)
    lines_read = 0
    earlier_limit = csv.field_size_limit(MAX_CELL_LENGTH)
    try:
        for cells in reader:
            text = "".join(itertools.islice(to_show, reader.line_num - lines_read))
            trimmed = [cell.strip(SPACES) for cell in cells]
            if any(trimmed):
                yield Record(skipped + lines_read + 1, trimmed, text)
            lines_read = reader.line_num
    finally:
        csv.field_size_limit(earlier_limit)


def _reader(lines: Iterable[str], delimiter: str, escape: str, strict: bool = False) -> Any:
    escapechar = None if escape == '"' else escape
    return csv.reader(lines, delimiter=delimiter, escapechar=escapechar, skipinitialspace=True, strict=strict)
