"""The rules about a single cell of text: whether it is missing, which kind of value it is, and how that is spelled.

Header detection, type inference and the types of a command's output all follow from `classify`. The patterns run in
pyarrow, so they are RE2.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Flag = TypeVar("Flag", bound=enum.IntFlag)


class CellKind(enum.IntFlag):
    """What a trimmed cell's text looks like. A column's flags are the union of its cells' flags."""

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


class Trait(enum.IntFlag):
    """What else is true of a cell."""

    PADDED = enum.auto()  # It has spaces around it.
    MISSING = enum.auto()  # It is a word for a missing value.
    LOSSLESS = enum.auto()  # Its value, once parsed, can be written as the same text. This isn't so for 1.10 or +49.


ANY_KIND = ~CellKind(0)
NUMBERS = CellKind(CellKind.BLANK - 1)  # all kinds that are listed above `BLANK`
DECIMALS = CellKind.PLAIN | CellKind.DOT | CellKind.DOT_OR_THOUSANDS  # numbers, but no integers, as programs write them
ISO_TIMES = CellKind.DATE | CellKind.TIME | CellKind.ZONED_TIME
ANY_TIME = ISO_TIMES | CellKind.OTHER_DATE
# The Spark type of a column whose cells all have one kind.
SQL_TYPES = {
    CellKind.WHOLE: "long",
    CellKind.BOOLEAN: "boolean",
    CellKind.DATE: "date",
    CellKind.TIME: "timestamp_ntz",
    CellKind.ZONED_TIME: "timestamp",
}

SPACES = " \t\u00a0"
# These cells, in any case, are missing values among numbers, times and booleans.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "?", "null", "nan", "\\n")
THOUSANDS_SEPARATORS = " '\u00a0\u202f\u2019"  # besides the dot and the comma
SIGN = "[+\u2212-]?"
EXPONENT = r"([eE][+-]?\d+)?"
ZERO_FRACTION = "[.,]00?"
ISO_DATE = r"\d{4}-\d\d-\d\d"
ISO_TIME = ISO_DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"


def _digits(thousands: str) -> str:
    return rf"([1-9]\d{{0,2}}([{thousands}{THOUSANDS_SEPARATORS}]\d{{3}})+|\d+)"


def _number(mark: str, thousands: str) -> str:
    return rf"{SIGN}({_digits(thousands)}([{mark}]\d*)?|[{mark}]\d+){EXPONENT}"


# In both tables, the first pattern that matches the whole cell applies.
KINDS = {
    CellKind.WHOLE: r"[+-]?(0|[1-9]\d{0,17})",
    CellKind.CODE: r"[+-]?\d+",
    CellKind.DOT_OR_THOUSANDS: rf"{SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    CellKind.COMMA_OR_THOUSANDS: rf"{SIGN}[1-9]\d{{0,2}},\d{{3}}",
    CellKind.PLAIN: rf"{SIGN}{_digits('')}{EXPONENT}|{SIGN}(?i:inf|infinity)",
    CellKind.DOT: _number(".", ","),
    CellKind.COMMA: _number(",", "."),
    CellKind.BLANK: "(?i)none|nil|[.\u2013\u2014-]|--",
    CellKind.BOOLEAN: "(?i)true|false",
    CellKind.DATE: ISO_DATE,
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
SPELLINGS = {
    Spelling.PHONE: r"\+\d{7,18}",
    Spelling.WHOLE: rf"[+-]?\d{{1,15}}({ZERO_FRACTION})?",
    Spelling.LONG_WHOLE: rf"[+-]?(\d{{16,18}}({ZERO_FRACTION})?|\d{{19}})",
    Spelling.SHORTEST: r"-?(0|[1-9]\d*)[.,]\d*[1-9]",
}
# The texts that programs write for typed values. Only these can be `LOSSLESS`.
CANONICAL = (
    r"0|-?[1-9]\d*",
    r"-?(0|[1-9]\d{0,14})\.0",
    r"-?(0|[1-9]\d*)\.\d*[1-9]",
    r"-?[1-9](\.\d*[1-9])?e[+-]\d\d+",  # Python's exponents
    r"-?[1-9]\.(0|\d*[1-9])E-?\d+",  # Java's exponents
    "true|false|True|False|TRUE|FALSE",
    # Spark refuses to write times before 1900 to Parquet, and has none that are finer than microseconds.
    r"(19|[2-9]\d)\d\d-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6}0{0,3})?)?(Z|\+00:00)?)?",
)


def classify(
    cells: pa.Array, missing_words: Sequence[str] = MISSING_WORDS, checks_lossless: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `CellKind`, the `Spelling` and the `Trait`s of each cell. Only numbers have a spelling."""
    trimmed = pc.utf8_trim(cells, SPACES)
    kinds = _kinds(trimmed)

    spellings = np.zeros(len(cells), np.int64)
    numbers = np.flatnonzero(kinds & NUMBERS.value)
    spellings[numbers] = _first_matches(trimmed.take(numbers), SPELLINGS, Spelling.OTHER)

    traits = np.zeros(len(cells), np.int64)
    traits[_to_numpy(pc.not_equal(pc.binary_length(trimmed), pc.binary_length(cells)))] |= Trait.PADDED.value
    traits[_is_word(trimmed, missing_words)] |= Trait.MISSING.value
    if checks_lossless:
        traits[_is_lossless(cells, kinds)] |= Trait.LOSSLESS.value
    return kinds, spellings, traits


def _kinds(cells: pa.Array) -> np.ndarray:
    kinds = np.full(len(cells), CellKind.TEXT.value)
    # One test for all patterns spares ordinary text the test for each.
    special = np.flatnonzero(_matches(cells, *KINDS.values()))
    kinds[special] = _first_matches(cells.take(special), KINDS, CellKind.TEXT)
    codes = np.flatnonzero(kinds == CellKind.CODE.value)
    kinds[codes[_is_long_of_19_digits(cells.take(codes))]] = CellKind.WHOLE.value
    return kinds


def _is_long_of_19_digits(cells: pa.Array) -> np.ndarray:
    """Return whether each cell has 19 digits and still fits a long, which a pattern alone can't tell."""
    is_in_range = pc.less_equal(pc.ascii_ltrim(cells, "-"), str(2**63 - 1))
    is_lowest = pc.equal(cells, str(-(2**63)))
    return _matches(cells, r"-?[1-9]\d{18}") & _to_numpy(pc.or_(is_in_range, is_lowest))


def _is_lossless(cells: pa.Array, kinds: np.ndarray) -> np.ndarray:
    """Return whether a cast preserves each cell. The usual words for a missing value count, since they become null."""
    is_lossless = _matches(cells, *CANONICAL) & (kinds != CellKind.CODE.value)
    decimals = np.flatnonzero(is_lossless & (kinds & DECIMALS.value > 0))
    is_lossless[decimals] = _fits_a_double(cells.take(decimals))
    times = np.flatnonzero(is_lossless & (kinds & ISO_TIMES.value > 0))
    is_lossless[times] = _has_a_real_date(cells.take(times))
    return is_lossless | _is_word(cells, MISSING_WORDS)


def _fits_a_double(cells: pa.Array) -> np.ndarray:
    """Return whether each number keeps all its significant digits in a round trip through float64."""
    written_back = cells.cast(pa.float64()).cast(cells.type)
    return _to_numpy(pc.equal(_significant_digits(cells), _significant_digits(written_back)))


def _significant_digits(numbers: pa.Array) -> pa.Array:
    return pc.ascii_trim(pc.replace_substring_regex(numbers, "[eE].*|[.-]", ""), "0")


def _has_a_real_date(cells: pa.Array) -> np.ndarray:
    dates = pc.utf8_slice_codeunits(cells, 0, len("2024-01-31"))
    # strptime accepts February 30 as a day in March, so the date is written back and compared.
    parsed = pc.strptime(dates, "%Y-%m-%d", "s", error_is_null=True)
    written_back = parsed.cast(pa.date32()).cast(dates.type)
    return _to_numpy(pc.equal(dates, written_back).fill_null(False))


def _first_matches(cells: pa.Array, patterns: Mapping[Flag, str], default: Flag) -> np.ndarray:
    """Return, for each cell, the flag of the first pattern that matches all of it."""
    flags = np.full(len(cells), default.value)
    unmatched = np.arange(len(cells))
    for flag, pattern in patterns.items():
        if not len(unmatched):
            break
        matches = _matches(cells, pattern)
        flags[unmatched[matches]] = flag.value
        unmatched = unmatched[~matches]
        cells = cells.filter(pa.array(~matches))
    return flags


def _matches(cells: pa.Array, *patterns: str) -> np.ndarray:
    """Return whether any of the patterns matches all of each cell."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns)
    return _to_numpy(pc.match_substring_regex(cells, f"^(?:{alternatives})$"))


def _is_word(cells: pa.Array, words: Sequence[str]) -> np.ndarray:
    return _to_numpy(pc.is_in(pc.utf8_lower(cells), pa.array(words, cells.type)))


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
