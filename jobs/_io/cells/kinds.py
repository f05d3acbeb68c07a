"""Classify cells by whether their text is a number, a time or a word. The patterns run in pyarrow, so they are RE2."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

THOUSANDS_SEPARATORS = " '\u00a0\u202f\u2019"  # besides the dot and the comma
SIGN = "[+\u2212-]?"
EXPONENT = r"([eE][+-]?\d+)?"

Flag = TypeVar("Flag", bound=enum.IntFlag)


class CellKind(enum.IntFlag):
    """What a cell's text looks like. A column's flags are the union of its cells' flags."""

    WHOLE = enum.auto()
    CODE = enum.auto()  # digits that a cast to long would not preserve: 007, or too many of them
    PLAIN = enum.auto()  # any other number without a dot or a comma
    DOT = enum.auto()  # a number only if the decimal mark is a dot
    COMMA = enum.auto()  # a number only if the decimal mark is a comma
    DOT_OR_THOUSANDS = enum.auto()  # 1.234
    COMMA_OR_THOUSANDS = enum.auto()  # 1,234
    BLANK = enum.auto()  # "none" or "-": a missing value among numbers, but a real value among words
    BOOLEAN = enum.auto()
    DATE = enum.auto()
    TIME = enum.auto()
    ZONED_TIME = enum.auto()
    OTHER_DATE = enum.auto()
    UNIT = enum.auto()  # $12, 12%, (12), 12-, 1.5 kg
    TOTAL = enum.auto()  # the word that names a row of totals
    TEXT = enum.auto()


class Spelling(enum.IntFlag):
    """How a number is written, which tells whether two different texts could become the same double."""

    WHOLE = enum.auto()  # 7, or 7.0 as pandas writes it in a column with missing values
    LONG_WHOLE = enum.auto()  # the same, with more digits than a double holds
    SHORTEST = enum.auto()  # 1.25
    PHONE = enum.auto()  # +4930123
    OTHER = enum.auto()  # 1.10, 12E3


ZERO_FRACTION = "[.,]00?"
SPELLINGS = {
    Spelling.PHONE: r"\+\d{7,18}",
    Spelling.WHOLE: rf"[+-]?\d{{1,15}}({ZERO_FRACTION})?",
    Spelling.LONG_WHOLE: rf"[+-]?(\d{{16,18}}({ZERO_FRACTION})?|\d{{19}})",
    Spelling.SHORTEST: r"-?(0|[1-9]\d*)[.,]\d*[1-9]",
}
NUMBERS = CellKind(CellKind.BLANK - 1)
TIMES = CellKind.DATE | CellKind.TIME | CellKind.ZONED_TIME
ANY_TIME = TIMES | CellKind.OTHER_DATE


def _digits(thousands: str) -> str:
    return rf"([1-9]\d{{0,2}}([{thousands}{THOUSANDS_SEPARATORS}]\d{{3}})+|\d+)"


def _number(mark: str, thousands: str) -> str:
    return rf"{SIGN}({_digits(thousands)}([{mark}]\d*)?|[{mark}]\d+){EXPONENT}"


ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
PATTERNS = {
    CellKind.WHOLE: r"[+-]?(0|[1-9]\d{0,17})",
    CellKind.CODE: r"[+-]?\d+",
    CellKind.DOT_OR_THOUSANDS: rf"{SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    CellKind.COMMA_OR_THOUSANDS: rf"{SIGN}[1-9]\d{{0,2}},\d{{3}}",
    CellKind.PLAIN: rf"{SIGN}{_digits('')}{EXPONENT}|{SIGN}(?i:inf|infinity)",
    CellKind.DOT: _number(".", ","),
    CellKind.COMMA: _number(",", "."),
    CellKind.BLANK: "(?i)none|nil|[.\u2013\u2014-]|--",
    CellKind.BOOLEAN: "(?i)true|false",
    CellKind.DATE: r"\d{4}-\d\d-\d\d",
    CellKind.TIME: ISO_TIME,
    CellKind.ZONED_TIME: ISO_TIME + r" ?(Z|UTC|[+-]\d\d(:?\d\d)?)",
    CellKind.OTHER_DATE: r"(\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[/.]\d\d?[/.]\d\d?"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}"
    r"|[A-Za-z]{3,9} \d\d?, \d{4})([T ]\d\d?:\d\d.*)?",
    CellKind.UNIT: rf"{SIGN}\p{{Sc}} ?-?[\d.,{THOUSANDS_SEPARATORS}]+|"
    rf"{SIGN}[\d.,{THOUSANDS_SEPARATORS}]+(%|\p{{Sc}})|\([\d.,]+\)"
    rf"|\d[\d.,]*-|{SIGN}\d+[.,]\d+ °?\p{{L}}{{1,4}}",
    CellKind.TOTAL: "(?i)((grand )?totals?|sum|summe|gesamt(ergebnis)?):?",
}


def kinds_of(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the `CellKind` and the `Spelling` of each trimmed cell. The spelling is 0 unless the cell is a number."""
    kinds = np.full(len(cells), CellKind.TEXT.value)
    special = np.flatnonzero(_match(cells, "|".join(f"(?:{pattern})" for pattern in PATTERNS.values())))
    kinds[special] = first_matches(cells.take(special), PATTERNS, CellKind.TEXT)
    codes = np.flatnonzero(kinds == CellKind.CODE.value)
    kinds[codes[fits_a_long(cells.take(codes))]] = CellKind.WHOLE.value

    spellings = np.zeros(len(cells), np.int64)
    numbers = np.flatnonzero(kinds & NUMBERS.value)
    spellings[numbers] = first_matches(cells.take(numbers), SPELLINGS, Spelling.OTHER)
    return kinds, spellings


def fits_a_long(cells: pa.Array) -> np.ndarray:
    """Return whether each cell is a nonzero 64-bit integer, written as Java writes it."""
    in_range = pc.or_(pc.less_equal(pc.ascii_ltrim(cells, "-"), str(2**63 - 1)), pc.equal(cells, str(-(2**63))))
    is_longest = _match(cells, r"-?[1-9]\d{18}") & in_range.to_numpy(zero_copy_only=False)
    return is_longest | _match(cells, r"-?[1-9]\d{0,17}")


def first_matches(cells: pa.Array, patterns: Mapping[Flag, str], other: Flag) -> np.ndarray:
    """Return, for each cell, the flag of the first pattern that matches all of it."""
    flags = np.full(len(cells), int(other))
    unmatched = np.arange(len(cells))
    for flag, pattern in patterns.items():
        if not len(unmatched):
            break
        matches = _match(cells, pattern)
        flags[unmatched[matches]] = flag.value
        unmatched = unmatched[~matches]
        cells = cells.filter(~matches)
    return flags


def _match(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
