"""Choose the output type of a text file's column that a command copies to its output.

A column gets a type only if every cell is that type's canonical spelling of its value. So 1.10, +4930123 and 12E3 stay
text.
"""

from __future__ import annotations

import enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells.kinds import first_matches, fits_a_long


class LiteralForm(enum.IntFlag):
    """The kind of literal that a cell is. A column's flags are the union of its cells' flags."""

    SHORT_WHOLE = enum.auto()  # at most 15 digits, so a double also holds it exactly
    LONG_WHOLE = enum.auto()
    POINT_ZERO = enum.auto()  # 7.0
    FRACTION = enum.auto()
    BOOLEAN = enum.auto()
    DATE = enum.auto()
    TIME = enum.auto()
    UTC_TIME = enum.auto()
    OTHER = enum.auto()


DATE = r"(19|[2-9]\d)\d\d-\d\d-\d\d"  # Spark refuses to write times before 1900 to Parquet.
TIME = DATE + r"[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6}0{0,3})?)?"
PYTHONS_EXPONENT = r"[1-9](\.\d*[1-9])?e[+-]\d\d+"
JAVAS_EXPONENT = r"[1-9]\.(0|\d*[1-9])E-?\d+"
PATTERNS = {
    LiteralForm.SHORT_WHOLE: r"0|-?[1-9]\d{0,14}",
    LiteralForm.LONG_WHOLE: r"-?[1-9]\d{15,18}",
    LiteralForm.POINT_ZERO: r"-?(0|[1-9]\d{0,14})\.0",
    LiteralForm.FRACTION: rf"-?((0|[1-9]\d*)\.\d*[1-9]|{PYTHONS_EXPONENT}|{JAVAS_EXPONENT})",
    LiteralForm.BOOLEAN: "true|false|True|False|TRUE|FALSE",
    LiteralForm.DATE: DATE,
    LiteralForm.TIME: TIME,
    LiteralForm.UTC_TIME: TIME + r"(Z|\+00:00)",
}
TIMES = LiteralForm.DATE | LiteralForm.TIME | LiteralForm.UTC_TIME
TYPES = {
    LiteralForm.SHORT_WHOLE | LiteralForm.LONG_WHOLE: "long",
    LiteralForm.SHORT_WHOLE | LiteralForm.FRACTION: "double",
    LiteralForm.POINT_ZERO | LiteralForm.FRACTION: "double",
    LiteralForm.BOOLEAN: "boolean",
    LiteralForm.DATE: "date",
    LiteralForm.TIME: "timestamp_ntz",
    LiteralForm.UTC_TIME: "timestamp",
}


def exact_type(forms: LiteralForm, has_times: bool) -> str | None:
    """Return the Spark type that preserves every cell with these forms, or None if only text does.

    `has_times` says whether the output format can store dates and timestamps.
    """
    if not forms or (forms & TIMES and not has_times):
        return None
    return next((type for allowed, type in TYPES.items() if forms in allowed), None)


def forms_of(cells: pa.Array) -> np.ndarray:
    """Return the `LiteralForm` of each cell."""
    forms = first_matches(cells, PATTERNS, LiteralForm.OTHER)
    checks = {LiteralForm.LONG_WHOLE: fits_a_long, LiteralForm.FRACTION: _fits_a_double, TIMES: _has_a_real_date}
    for form, is_exact in checks.items():
        indices = np.flatnonzero(forms & form.value)
        forms[indices[~is_exact(cells.take(indices))]] = LiteralForm.OTHER.value
    return forms


def _fits_a_double(cells: pa.Array) -> np.ndarray:
    """Return whether each number keeps all its significant digits in a round trip through float64."""
    written_back = cells.cast(pa.float64()).cast(cells.type)
    return pc.equal(_significant_digits(cells), _significant_digits(written_back)).to_numpy(zero_copy_only=False)


def _significant_digits(numbers: pa.Array) -> pa.Array:
    return pc.ascii_trim(pc.replace_substring_regex(numbers, "[eE].*|[.-]", ""), "0")


def _has_a_real_date(cells: pa.Array) -> np.ndarray:
    dates = pc.utf8_slice_codeunits(cells, 0, len("2024-01-31"))
    # strptime accepts February 30 as a day in March, so the date is written back and compared.
    parsed = pc.strptime(dates, "%Y-%m-%d", "s", error_is_null=True)
    written_back = parsed.cast(pa.date32()).cast(dates.type)
    return pc.equal(dates, written_back).fill_null(False).to_numpy(zero_copy_only=False)
