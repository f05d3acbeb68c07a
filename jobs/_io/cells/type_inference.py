"""Infer the type of each text column from all of its rows, and build the SQL that casts it."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame

from ..._base.errors import JobError
from ..staging import literal
from ..table import ReadRequest
from ..text.dialect import SPACES
from .kinds import ANY_TIME, NUMBERS, PATTERNS, THOUSANDS_SEPARATORS, TIMES, ZERO_FRACTION, CellKind, Spelling
from .stats import CellGroup

MOSTLY = 0.9  # A column with this share of numbers, or of times, is taken to be such a column with mistakes in it.
MARKS = {".": CellKind.DOT, ",": CellKind.COMMA}
CORRECT_IT = (
    "Correct it, pass --missing with it if it means missing, --drop the column, or make it a category in the config: "
    '{ kind = "vocabulary" }'
)


def cleaned(column: str, missing: Sequence[str]) -> str:
    """Return SQL that trims a cell, and gives null if its lower-case text is one of the `missing` words."""
    cell = f"btrim({column}, {literal(SPACES)})"
    return f"IF(lower({cell}) IN ({', '.join(map(literal, missing))}), NULL, {cell})"


class TypeInferrer:
    """Chooses types for the cleaned text columns of a DataFrame.

    `names` maps each column's name in the frame to the user's name for it, and `cells` has each column's statistics.
    """

    def __init__(
        self,
        frame: DataFrame,
        names: Mapping[str, str],
        cells: Mapping[str, Sequence[CellGroup]],
        request: ReadRequest,
        delimiter: str | None,
    ) -> None:
        self._frame = frame
        self._names = names
        self._options = request.options
        self._habits = request.habits
        self._is_training = request.is_training
        self._delimiter = delimiter
        self._cells = cells
        numeric = [kinds for column in names if not (kinds := self._kinds(column)) & ~NUMBERS]
        self._marks = functools.reduce(operator.or_, numeric, CellKind(0)) & (CellKind.DOT | CellKind.COMMA)
        # `typed` records its decisions here, under the user's column names.
        self.decimal_marks: dict[str, str] = {}
        self.numbered_categories: list[str] = []

    def typed(self, column: str, want: str | None) -> str:
        """Return SQL that casts a column to its type, or just `column` if it stays text.

        `want` is "number", "time" or "category", or None to infer the type. Raises `JobError` for a cell that doesn't
        fit.
        """
        kinds = self._kinds(column)
        if not kinds and want is None:
            return column
        all_numbers = kinds and not kinds & ~NUMBERS and not kinds & CellKind.CODE
        if all_numbers and want == "category" and self._keeps_its_text(column):
            return column
        if want == "number" or (all_numbers and want != "time"):
            return _or_null(column, "boolean") if kinds == CellKind.BOOLEAN else self._number(column)
        if kinds == CellKind.BOOLEAN:
            return f"CASE lower({column}) WHEN 'true' THEN true WHEN 'false' THEN false END"
        if want == "time" or (kinds and not kinds & ~ANY_TIME and want is None):
            return self._time(column)
        if want is None:
            if kinds & CellKind.CODE and kinds & (CellKind.DOT | CellKind.COMMA) and not kinds & ~NUMBERS:
                return self._number(column)
            numbers = self._count(column, NUMBERS | CellKind.UNIT)
            if kinds & ~NUMBERS and not kinds & CellKind.CODE and numbers >= MOSTLY * self._count(column, ~CellKind(0)):
                return self._number(column)  # This raises an error that shows a bad cell.
            if self._count(column, ANY_TIME) >= MOSTLY * self._count(column, ~CellKind(0)):
                raise self._error(column, ~(ANY_TIME | CellKind.BLANK), f"which is not a time. {CORRECT_IT}")
        elif not self._is_training:
            return self._among_new_categories(column)
        return column

    def _among_new_categories(self, column: str) -> str:
        """Return SQL for a category column that had numbers or booleans in training, and now has other text too.

        One cell of other text must not change what the other cells mean.
        """
        kinds = self._kinds(column)
        if kinds & NUMBERS & ~(CellKind.WHOLE | CellKind.CODE):
            problem = (
                "and in training its categories were plain numbers. Correct it, or pass --missing with it if it "
                "means missing"
            )
            raise self._error(column, kinds & ~NUMBERS or CellKind.CODE, problem)
        if kinds & CellKind.BOOLEAN:
            return f"IF(lower({column}) IN ('true', 'false'), lower({column}), {column})"
        return column

    def _kinds(self, column: str) -> CellKind:
        return (
            functools.reduce(operator.or_, (cells.kind for cells in self._cells[column]), CellKind(0)) & ~CellKind.BLANK
        )

    def _spellings(self, column: str) -> Spelling:
        return functools.reduce(operator.or_, (cells.spelling for cells in self._cells[column]), Spelling(0))

    def _count(self, column: str, kinds: int) -> int:
        return sum(cells.count for cells in self._cells[column] if cells.kind & kinds)

    def _keeps_its_text(self, column: str) -> bool:
        """Return whether a category column of numbers must stay text, because two texts could become one number.

        Otherwise it is read as numbers, as a Parquet file would have it. Only training data can stay text: a later file
        follows that decision.
        """
        name = self._names[column]
        spellings = self._spellings(column)
        is_rounded = Spelling.LONG_WHOLE | Spelling.SHORTEST in spellings
        could_merge = spellings & (Spelling.OTHER | Spelling.PHONE) or is_rounded
        if self._is_training and not could_merge:
            self.numbered_categories.append(name)
        elif spellings & Spelling.OTHER and name in self._habits.numbered_categories:
            text = next(cells.example for cells in self._cells[column] if cells.spelling == Spelling.OTHER)
            raise JobError(
                f"column {name!r} holds {text!r}, and in training its categories were plain numbers. If that is "
                "the same as the number, write it as short as it can be. If it is another category, train again."
            )
        return self._is_training and bool(could_merge)

    def _number(self, column: str) -> str:
        """Return SQL that parses a column as long or double. Raises `JobError` if a cell is not a number."""
        kinds = self._kinds(column)
        if kinds & ~NUMBERS:
            raise self._error(column, ~(NUMBERS | CellKind.BLANK), f"which is not a plain number. {CORRECT_IT}")
        if kinds == CellKind.WHOLE:
            self._decimal_mark(column)
            return _or_null(column, "long")
        spellings = self._spellings(column)
        is_whole = spellings in Spelling.WHOLE | Spelling.LONG_WHOLE | Spelling.PHONE
        if is_whole and spellings & ~Spelling.WHOLE and not kinds & CellKind.CODE:
            return _or_null(f"regexp_replace({column}, '{ZERO_FRACTION}$', '')", "long")
        if self._decimal_mark(column) == CellKind.COMMA:
            return _or_null(_translated(column, "\u2212,." + THOUSANDS_SEPARATORS, "-."), "double")
        return _or_null(_translated(column, "\u2212," + THOUSANDS_SEPARATORS, "-"), "double")

    def _decimal_mark(self, column: str) -> CellKind:
        """Choose a column's decimal mark from the options, its cells, the file's other columns or the training data.

        The choice is recorded in `decimal_marks`. Raises `JobError` if the marks conflict or a cell is ambiguous.
        """
        name = self._names[column]
        kinds = self._kinds(column)
        in_column = kinds & (CellKind.DOT | CellKind.COMMA)
        given = MARKS.get(self._options.decimal or "")
        in_training = MARKS.get(self._habits.decimal_marks.get(name, ""))
        mark = given or in_column or self._marks or in_training or CellKind(0)
        if in_column and (in_column != mark or len(in_column) > 1):
            problem = (
                "and numbers with the other decimal mark were found or asked for. Use one, and name it with --decimal"
            )
            raise self._error(column, CellKind.COMMA if in_column & CellKind.COMMA else CellKind.DOT, problem)
        if in_training and in_training in mark:
            mark = in_training
        elif not given and not in_column and (unclear := kinds & self._unclear(kinds, mark)):
            problem = "which could have decimals or thousands. Name the decimal mark, with --decimal"
            raise self._error(column, unclear, problem)
        if mark == CellKind.COMMA:
            self.decimal_marks[name] = ","
        elif mark == CellKind.DOT or kinds & CellKind.DOT_OR_THOUSANDS:
            self.decimal_marks[name] = "."
        return mark

    def _unclear(self, kinds: CellKind, mark: CellKind) -> CellKind:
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

    def _time(self, column: str) -> str:
        """Return SQL that parses a column as dates or timestamps. Runs a Spark job, to raise for an invalid one."""
        kinds = self._kinds(column)
        pattern = self._options.date_format
        if kinds & ~TIMES and pattern:
            value = _by_pattern(column, pattern, self._habits.date_format_in_utc)
        else:
            value = _or_null(
                column,
                "timestamp" if kinds & CellKind.ZONED_TIME else "timestamp_ntz" if kinds & CellKind.TIME else "date",
            )
            if kinds & ~TIMES or (kinds & CellKind.ZONED_TIME and kinds != CellKind.ZONED_TIME):
                problem = "which is not a time in one ISO form. Give its pattern, as in --date-format dd/MM/yyyy"
                raise self._error(column, kinds & ~TIMES or kinds & ~CellKind.ZONED_TIME, problem)
        present = f"{column} NOT RLIKE {literal(f'^(?:{PATTERNS[CellKind.BLANK]})$')}"
        for (text,) in self._frame.where(f"{value} IS NULL AND {present}").select(column).take(1):
            raise JobError(
                f"column {self._names[column]!r} holds {text!r}, which is no valid time"
                f"{f' as {pattern}' if pattern else ''}. Correct it, or pass --missing with it if it means missing."
            )
        return value

    def _error(self, column: str, kinds: int, problem: str) -> JobError:
        text = next(cells.example for cells in self._cells[column] if cells.kind & kinds)
        count = self._count(column, kinds)
        return JobError(f"column {self._names[column]!r} holds {text!r} (rows like it: {count:,}), {problem}.")


def _by_pattern(cell: str, pattern: str, in_utc: bool) -> str:
    """Return SQL that parses a date or a time with a datetime pattern, whatever the session's time zone.

    A time has a zone only if the pattern has one, or if `in_utc` is true.
    """
    letters = set(re.sub("'[^']*'", "", pattern))
    if not letters.isdisjoint("VzOXxZ"):
        return f"try_to_timestamp({cell}, {literal(pattern)})"
    instant = f"try_to_timestamp(concat({cell}, 'Z'), {literal(pattern + 'X')})"
    if letters.isdisjoint("HhKk"):
        return f"date_from_unix_date(CAST(unix_seconds({instant}) / 86400 AS INT))"
    if in_utc:
        return instant
    return f"(TIMESTAMP_NTZ '1970-01-01 00:00:00' + unix_micros({instant}) * INTERVAL '0.000001' SECOND)"


def _or_null(cell: str, type: str) -> str:
    return f"try_cast({cell} AS {type})"


def _translated(cell: str, characters: str, replacements: str) -> str:
    return f"translate({cell}, {literal(characters)}, {literal(replacements)})"
