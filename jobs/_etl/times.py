"""Parse and compare the values of the column by which a table is split in time."""

from __future__ import annotations

import datetime
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._arrow.numbers import as_doubles

from .._base.errors import JobError
from .._io.finite import is_number

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
MICROSECOND = datetime.timedelta(microseconds=1)
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# Text is read as a time only if its year comes first, since 11/1/2024 could be in January or in November.
YEAR_FIRST = (
    r"^(?P<year>\d{4})(?:[-/](?P<month>0?[1-9]|1[0-2])|-?Q(?P<quarter>[1-4])|-?W(?P<week>\d\d?))"
    r"(?:[-/](?P<day>\d\d?))?"
    r"(?:[T ](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?)?"
    r" ?(?:Z|UTC|(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)

CutOffLiteral = int | float | str  # a cut-off as it is written in a config


class CutOff(NamedTuple):
    """The value at which a set begins. A date counts days since 1970, and any other time counts microseconds."""

    value: int | float
    is_time: bool


def cut_off(written: CutOffLiteral, type: pa.DataType, name: str) -> CutOff:
    """Parse a config's cut-off for the column `name`. Raises `JobError` if it doesn't suit the column's type."""
    text = str(written)
    try:
        if pa.types.is_date(type) and isinstance(written, str):
            return CutOff((datetime.date.fromisoformat(written) - EPOCH.date()).days, True)
        if pa.types.is_timestamp(type) and isinstance(written, str):
            time = datetime.datetime.fromisoformat(written)
            if type.tz or not time.tzinfo:
                return CutOff((time.replace(tzinfo=time.tzinfo or datetime.timezone.utc) - EPOCH) // MICROSECOND, True)
        elif (is_number(type) or is_string(type)) and re.match(NUMBER, text):
            return CutOff(int(text) if text.lstrip("+-").isdigit() else float(text), False)
        elif is_string(type) and not np.isnan(microseconds := _times_in(pa.array([text]))[0]):
            return CutOff(float(microseconds), True)
    except ValueError:
        pass
    expected = "a number, or a time such as 2024-01-31" if is_string(type) else "a value of that type"
    raise JobError(f"[split] has the cut-off {written!r}, and the column {name!r} is {type}. Give {expected}.")


def as_written(start: CutOff, type: pa.DataType) -> CutOffLiteral:
    """Convert a cut-off to the form that it has in a config."""
    if not start.is_time:
        return int(start.value) if start.value % 1 == 0 else start.value
    if pa.types.is_date(type):
        return (EPOCH.date() + datetime.timedelta(days=start.value)).isoformat()
    time = EPOCH + int(start.value) * MICROSECOND
    return (time if getattr(type, "tz", None) else time.replace(tzinfo=None)).isoformat()


def positions(values: pa.Array, as_times: bool) -> np.ndarray:
    """Convert values to doubles that sort as they do, reading them as times or as numbers.

    A value that is missing, or is not of the kind asked for, becomes NaN.
    """
    if is_string(values.type):
        texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        return _times_in(texts) if as_times else _numbers_in(texts)
    if is_number(values.type):
        return np.full(len(values), np.nan) if as_times else as_doubles(values)
    if not as_times or not (pa.types.is_date(values.type) or pa.types.is_timestamp(values.type)):
        return np.full(len(values), np.nan)
    return _whole_numbers(values).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def has_reached(values: pa.Array, start: CutOff) -> np.ndarray:
    """Return whether each value is at or after the cut-off. Integers too large for a double are compared exactly."""
    if is_string(values.type) or isinstance(start.value, float) or pa.types.is_floating(values.type):
        return positions(values, start.is_time) >= start.value
    if pa.types.is_decimal(values.type):
        return np.array([value is not None and value >= start.value for value in values.to_pylist()])
    return _whole_numbers(values).fill_null(0).to_numpy() >= start.value


def _whole_numbers(values: pa.Array) -> pa.Array:
    return values.view(pa.from_numpy_dtype(f"i{values.type.bit_width // 8}"))


def _numbers_in(texts: pa.Array) -> np.ndarray:
    numbers = pc.if_else(pc.match_substring_regex(texts, NUMBER), pc.utf8_ltrim(texts, "+"), None)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _times_in(texts: pa.Array) -> np.ndarray:
    """Parse texts as microseconds since 1970, or as NaN where they are not times. Weeks are those of ISO 8601."""
    parts = pc.extract_regex(texts, YEAR_FIRST)

    def part(name: str, default: float = 0) -> np.ndarray:
        text = pc.struct_field(parts, name)
        return pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()).fill_null(default).to_numpy()

    months = (part("year") - 1970) * 12 + (part("month", 1) - 1) + 3 * (part("quarter", 1) - 1)
    first_day, next_month = (_first_days(months + later) for later in (0, 1))
    is_week = part("week") > 0
    first_monday = first_day + 3 - (first_day + 6) % 7  # Week 1 has January 4, and 1970 began on a Thursday.
    days = np.where(is_week, first_monday + 7 * (part("week") - 1), first_day) + (part("day", 1) - 1)
    is_valid = parts.is_valid().to_numpy(zero_copy_only=False) & (part("week", 1) >= 1) & (part("week") <= 53)
    is_valid &= (part("day", 1) >= 1) & (part("day", 1) <= np.where(is_week, 7, next_month - first_day))
    is_valid &= (part("hour") <= 24) & (part("minute") < 60) & (part("second") < 61)
    is_west = pc.equal(pc.struct_field(parts, "sign"), "-").fill_null(False).to_numpy(zero_copy_only=False)
    zone = np.where(is_west, -1, 1) * (60 * part("zone_hour") + part("zone_minute"))
    minutes = (days * 24 + part("hour")) * 60 + part("minute") - zone
    microseconds = minutes * 60e6 + np.rint(part("second") * 1e6)
    return np.where(is_valid, microseconds, np.nan)


def _first_days(months: np.ndarray) -> np.ndarray:
    """Convert months since 1970 to the days since 1970 on which they begin."""
    return months.astype(np.int64).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
