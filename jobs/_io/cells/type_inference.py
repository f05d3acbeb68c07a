"""Choose the type of each text column from the statistics of all its cells, and build the SQL that casts it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from ..._base.errors import JobError
from ..sql import literal
from ..table import ReadRequest
from .kinds import (
    ANY_KIND,
    ANY_TIME,
    DECIMALS,
    ISO_TIMES,
    KINDS,
    NUMBERS,
    SQL_TYPES,
    THOUSANDS_SEPARATORS,
    ZERO_FRACTION,
    CellKind,
    Spelling,
    Trait,
)
from .stats import ColumnStats

MOSTLY = 0.9  # A column with this share of numbers, or of times, is taken to be such a column with mistakes in it.
MARKS = {".": CellKind.DOT, ",": CellKind.COMMA}
EITHER_MARK = CellKind.DOT | CellKind.COMMA
CORRECT_IT = (
    "Correct it, pass --missing with it if it means missing, --drop the column, or make it a category in the config: "
    '{ kind = "vocabulary" }'
)


@dataclass(frozen=True)
class TextColumn:
    """A column that may get another type. `sql` gives its cells trimmed, and null where they are missing."""

    name: str
    sql: str
    stats: ColumnStats

    def cast(self, type: str) -> str:
        return f"try_cast({self.sql} AS {type})"

    def error(self, kinds: CellKind, problem: str) -> JobError:
        """Return an error that shows the column's first cell of these kinds."""
        example = self.stats.example(kinds)
        count = self.stats.count(kinds)
        return JobError(f"column {self.name!r} holds {example!r} (rows like it: {count:,}), {problem}.")


class TypeInferrer:
    """Chooses the types in which a model reads the text `columns` of `frame`."""

    def __init__(
        self, frame: DataFrame, columns: Sequence[TextColumn], request: ReadRequest, delimiter: str | None
    ) -> None:
        self._frame = frame
        self._request = request
        self._delimiter = delimiter
        self._marks_in_file = CellKind(0)
        for column in columns:
            if column.stats.kinds in NUMBERS:
                self._marks_in_file |= column.stats.kinds & EITHER_MARK
        # `typed` records its decisions here, by the columns' names.
        self.decimal_marks: dict[str, str] = {}
        self.numbered_categories: list[str] = []

    def typed(self, column: TextColumn) -> str | None:
        """Return SQL that casts a column to its type, or None if it stays text. Raises `JobError` for a bad cell."""
        if column.stats.kinds == CellKind.BOOLEAN:
            return column.cast("boolean")
        match self._request.wants.get(column.name):
            case "number":
                return self._number(column)
            case "time":
                return self._time(column)
            case "category":
                return self._category(column)
        return self._inferred(column)

    def _inferred(self, column: TextColumn) -> str | None:
        """Return SQL that converts the column to the type of its cells, or None if it stays text.

        If nearly all cells are numbers or times, the others are taken for mistakes, and raise an error.
        """
        stats = column.stats
        kinds = stats.kinds
        if not kinds:
            return None
        if kinds in NUMBERS:
            is_codes = kinds & CellKind.CODE and not kinds & EITHER_MARK
            return None if is_codes else self._number(column)
        if kinds in ANY_TIME:
            return self._time(column)
        most_cells = MOSTLY * stats.count(ANY_KIND)
        if not kinds & CellKind.CODE and stats.count(NUMBERS | CellKind.UNIT) >= most_cells:
            raise column.error(kinds & ~NUMBERS, f"which is not a plain number. {CORRECT_IT}")
        if stats.count(ANY_TIME) >= most_cells:
            raise column.error(kinds & ~ANY_TIME, f"which is not a time. {CORRECT_IT}")
        return None

    def _category(self, column: TextColumn) -> str | None:
        """Read categories that are all numbers as numbers, as a Parquet file would have them, unless two could merge.

        Only training data decides that. A later file gets here if the categories were numbers or booleans in training.
        """
        kinds = column.stats.kinds
        spellings = column.stats.spellings
        is_numbers = kinds and kinds in NUMBERS & ~CellKind.CODE
        if self._request.is_training:
            is_rounded = (Spelling.LONG_WHOLE | Spelling.SHORTEST) in spellings
            if not is_numbers or is_rounded or spellings & (Spelling.OTHER | Spelling.PHONE):
                return None
            self.numbered_categories.append(column.name)
        elif not is_numbers:
            return _among_new_categories(column)
        elif spellings & Spelling.OTHER and column.name in self._request.habits.numbered_categories:
            text = next(group.example for group in column.stats.values if group.spelling == Spelling.OTHER)
            raise JobError(
                f"column {column.name!r} holds {text!r}, and in training its categories were plain numbers. If that is "
                "the same as the number, write it as short as it can be. If it is another category, train again."
            )
        return self._number(column)

    def _number(self, column: TextColumn) -> str:
        """Return SQL that parses a column as long or double. Raises `JobError` if a cell is not a number."""
        kinds = column.stats.kinds
        if kinds not in NUMBERS:
            raise column.error(kinds & ~NUMBERS, f"which is not a plain number. {CORRECT_IT}")
        if kinds == CellKind.WHOLE:
            self._decimal_mark(column)  # Later files may have fractions here, and need the recorded mark.
            return column.cast("long")
        spellings = column.stats.spellings
        is_whole = spellings in Spelling.WHOLE | Spelling.LONG_WHOLE | Spelling.PHONE
        if is_whole and spellings & ~Spelling.WHOLE and not kinds & CellKind.CODE:  # A double would lose digits.
            return f"try_cast(regexp_replace({column.sql}, '{ZERO_FRACTION}$', '') AS long)"
        # `translate` deletes the characters that have no replacement, which are the separators of thousands.
        if self._decimal_mark(column) == CellKind.COMMA:
            characters, replacements = "\u2212,." + THOUSANDS_SEPARATORS, "-."
        else:
            characters, replacements = "\u2212," + THOUSANDS_SEPARATORS, "-"
        return f"try_cast(translate({column.sql}, {literal(characters)}, {literal(replacements)}) AS double)"

    def _decimal_mark(self, column: TextColumn) -> CellKind:
        """Choose a column's decimal mark from the options, its cells, the file's other columns or the training data.

        The choice is recorded in `decimal_marks`. Raises `JobError` if the marks conflict or a cell is ambiguous.
        """
        kinds = column.stats.kinds
        in_column = kinds & EITHER_MARK
        given = MARKS.get(self._request.options.decimal or "")
        in_training = MARKS.get(self._request.habits.decimal_marks.get(column.name, ""))
        mark = given or in_column or self._marks_in_file or in_training or CellKind(0)
        if in_column and (in_column != mark or in_column == EITHER_MARK):
            raise column.error(
                in_column & CellKind.COMMA or CellKind.DOT,
                "and numbers with the other decimal mark were found or asked for. Use one, and name it with --decimal",
            )
        ambiguous = kinds & self._ambiguous_kinds(kinds, mark)
        if in_training and in_training in mark:
            mark = in_training
        elif ambiguous and not given and not in_column:
            raise column.error(
                ambiguous, "which could have decimals or thousands. Name the decimal mark, with --decimal"
            )
        if mark == CellKind.COMMA:
            self.decimal_marks[column.name] = ","
        elif mark == CellKind.DOT or kinds & CellKind.DOT_OR_THOUSANDS:
            self.decimal_marks[column.name] = "."
        return mark

    def _ambiguous_kinds(self, kinds: CellKind, mark: CellKind) -> CellKind:
        """Return the kinds of cells that are ambiguous under `mark`. With no hint, a dot is a decimal point."""
        if mark == CellKind.DOT:
            return CellKind(0)
        if mark == CellKind.COMMA:
            return CellKind.DOT_OR_THOUSANDS
        # Files with decimal commas use another delimiter, and their whole numbers look like 950 and 1.200.
        like_thousands = self._delimiter == ";" or (self._delimiter not in (",", None) and kinds & CellKind.WHOLE)
        if like_thousands and not mark:
            return CellKind.COMMA_OR_THOUSANDS | CellKind.DOT_OR_THOUSANDS
        return CellKind.COMMA_OR_THOUSANDS

    def _time(self, column: TextColumn) -> str:
        """Return SQL that parses a column as dates or timestamps. Runs a Spark job, to raise for an invalid one."""
        pattern = self._request.options.date_format
        if pattern and column.stats.kinds not in ISO_TIMES:
            value = _time_by_pattern(column.sql, pattern, self._request.habits.date_format_in_utc)
        else:
            value = _iso_time(column)
        blank = literal(f"^(?:{KINDS[CellKind.BLANK]})$")
        invalid = self._frame.where(f"{value} IS NULL AND {column.sql} NOT RLIKE {blank}").select(column.sql).first()
        if invalid:
            as_pattern = f" as {pattern}" if pattern else ""
            raise JobError(
                f"column {column.name!r} holds {invalid[0]!r}, which is not a valid time{as_pattern}. "
                "Correct it, or pass --missing with it if it means missing."
            )
        return value


def lossless_type(stats: ColumnStats, has_times: bool) -> str | None:
    """Return the Spark type that preserves every cell of a column that a command copies, or None if only text does.

    `has_times` says whether the output format can store dates and timestamps.
    """
    if not all(Trait.LOSSLESS in group.traits for group in stats.groups):
        return None
    groups = [group for group in stats.groups if group.kind != CellKind.TEXT]  # without the words that become null
    kinds = CellKind(sum({group.kind for group in groups}))
    if not kinds or (kinds & ISO_TIMES and not has_times):
        return None
    if kinds in SQL_TYPES:
        return SQL_TYPES[kinds]
    if kinds not in CellKind.WHOLE | DECIMALS or any(group.spelling == Spelling.LONG_WHOLE for group in groups):
        return None
    has_point_zero = any(group.kind != CellKind.WHOLE and group.spelling == Spelling.WHOLE for group in groups)
    return None if has_point_zero and kinds & CellKind.WHOLE else "double"  # A double can't tell 7.0 from 7.


def _among_new_categories(column: TextColumn) -> str | None:
    """Return SQL for a category column that had numbers or booleans in training, and now has other text too.

    One cell of other text must not change what the other cells mean.
    """
    kinds = column.stats.kinds
    if kinds & NUMBERS & ~(CellKind.WHOLE | CellKind.CODE):
        raise column.error(
            kinds & ~NUMBERS or CellKind.CODE,
            "and in training its categories were plain numbers. Correct it, or pass --missing with it if it means "
            "missing",
        )
    if kinds & CellKind.BOOLEAN:
        return f"IF(lower({column.sql}) IN ('true', 'false'), lower({column.sql}), {column.sql})"
    return None


def _iso_time(column: TextColumn) -> str:
    """Return SQL that parses ISO dates and times. Raises `JobError` for others, or if only some have a time zone."""
    kinds = column.stats.kinds
    problem = "which is not a time in one ISO form. Give its pattern, as in --date-format dd/MM/yyyy"
    if kinds not in ISO_TIMES:
        raise column.error(kinds & ~ISO_TIMES, problem)
    if kinds & CellKind.ZONED_TIME and kinds != CellKind.ZONED_TIME:
        raise column.error(kinds & ~CellKind.ZONED_TIME, problem)
    finest_kind = max((kind for kind in CellKind if kind in kinds), default=CellKind.DATE)
    return column.cast(SQL_TYPES[finest_kind])


def _time_by_pattern(cell: str, pattern: str, in_utc: bool) -> str:
    """Return SQL that parses a date or a time with a datetime pattern, whatever the session's time zone.

    A time has a zone only if the pattern has one, or if `in_utc` is true.
    """
    letters = set(re.sub("'[^']*'", "", pattern))
    has_zone = not letters.isdisjoint("VzOXxZ")
    has_hour = not letters.isdisjoint("HhKk")
    if has_zone:
        return f"try_to_timestamp({cell}, {literal(pattern)})"
    instant = f"try_to_timestamp(concat({cell}, 'Z'), {literal(pattern + 'X')})"
    if not has_hour:
        return f"date_from_unix_date(CAST(unix_seconds({instant}) / 86400 AS INT))"
    if in_utc:
        return instant
    return f"(TIMESTAMP_NTZ '1970-01-01 00:00:00' + unix_micros({instant}) * INTERVAL '0.000001' SECOND)"
