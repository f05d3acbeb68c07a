"""Give text cells their types, judging each column by all of its rows."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame

from .._base.errors import JobError
from .cell_kinds import ANY_TIME, NUMBERS, PATTERNS, THOUSANDS_SEPARATORS, TIMES, ZERO_FRACTION, CellKind, Spelling
from .dialect import SPACES
from .staging import literal
from .table import ReadRequest
from .text_stats import CellGroup

MOSTLY = 0.9  # a column with this share of numbers, or of times, is one of those with mistakes in it
MARKS = {".": CellKind.DOT, ",": CellKind.COMMA}
CORRECT_IT = (
    "Correct it, pass --missing with it if it means missing, --drop the column, or make it a category in the config: "
    '{ kind = "vocabulary" }'
)


def cleaned(column: str, missing: Sequence[str]) -> str:
    """Return SQL for a cell without the spaces around it, which is null if it is a `missing` word in any case."""
    cell = f"btrim({column}, {literal(SPACES)})"
    return f"IF(lower({cell}) IN ({', '.join(map(literal, missing))}), NULL, {cell})"


class TypeInferrer:
    """Types for the cleaned text columns `names` (Spark's name to the user's) of a frame, by their `cells`."""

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
        # What `typed` has decided, by the user's names.
        self.decimal_marks: dict[str, str] = {}
        self.numbered_categories: list[str] = []

    def typed(self, column: str, want: str | None) -> str:
        """SQL. `want` is what the column is for: a number, a time, a category, or None if that is open."""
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
                return self._number(column)  # which says what is wrong
            if self._count(column, ANY_TIME) >= MOSTLY * self._count(column, ~CellKind(0)):
                raise self._error(column, ~(ANY_TIME | CellKind.BLANK), f"which is not a time. {CORRECT_IT}")
        elif not self._is_training:
            return self._among_new_categories(column)
        return column

    def _among_new_categories(self, column: str) -> str:
        """Training had numbers or booleans here. One cell of other text mustn't change what the rest mean."""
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
        """Categories are read as numbers, as a Parquet file would have them, unless two texts could become one."""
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
        """From the options, the column's own cells, the file's other columns, or the training data."""
        name = self._names[column]
        kinds = self._kinds(column)
        own = kinds & (CellKind.DOT | CellKind.COMMA)
        given = MARKS.get(self._options.decimal or "")
        usual = MARKS.get(self._habits.decimal_marks.get(name, ""))
        mark = given or own or self._marks or usual or CellKind(0)
        if own and (own != mark or len(own) > 1):
            problem = (
                "and numbers with the other decimal mark were found or asked for. Use one, and name it with --decimal"
            )
            raise self._error(column, CellKind.COMMA if own & CellKind.COMMA else CellKind.DOT, problem)
        if usual and usual in mark:
            mark = usual
        elif not given and not own and (unclear := kinds & self._unclear(kinds, mark)):
            problem = "which could have decimals or thousands. Name the decimal mark, with --decimal"
            raise self._error(column, unclear, problem)
        if mark == CellKind.COMMA:
            self.decimal_marks[name] = ","
        elif mark == CellKind.DOT or kinds & CellKind.DOT_OR_THOUSANDS:
            self.decimal_marks[name] = "."
        return mark

    def _unclear(self, kinds: CellKind, mark: CellKind) -> CellKind:
        """The cells that can't be read without knowing the mark. A dot is a decimal point unless there is a sign."""
        if mark == CellKind.DOT:
            return CellKind(0)
        if mark == CellKind.COMMA:
            return CellKind.DOT_OR_THOUSANDS
        # Where a comma is the decimal mark, files have another delimiter, and whole numbers look like 950 and 1.200.
        like_thousands = self._delimiter == ";" or (self._delimiter not in (",", None) and kinds & CellKind.WHOLE)
        if like_thousands and not mark:
            return CellKind.COMMA_OR_THOUSANDS | CellKind.DOT_OR_THOUSANDS
        return CellKind.COMMA_OR_THOUSANDS

    def _time(self, column: str) -> str:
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
    """Return SQL for a date or a time, which has a zone only if the pattern does. The session's zone plays no part."""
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
