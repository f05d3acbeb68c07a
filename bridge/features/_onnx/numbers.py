"""Apply the columns' rules to doubles, take the parts of times, and scale numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import offsets_of
from ..._base.onnx_graph import Value
from .._column_types import ColumnRule
from .._floats import parser_tolerance
from .._kinds.base import FLOAT32_MAX, nearest_float32
from .._kinds.numeric import MAX_DEVIATIONS, MIN_SENTINEL, Moments, Numeric, sentinel_margin
from .._kinds.piecewise import MISSING_POSITION, pieces_of
from .search import boundaries_reached

DAY = 86400
# The calendar repeats every 400 years. These are the days since 1970 on which the months of one cycle start.
*MONTH_STARTS, CYCLE_DAYS = np.arange(400 * 12 + 1).astype("datetime64[M]").astype("datetime64[D]").astype(float)
FIRST_WEEKDAY = 3  # 1970 began on a Thursday.


def conformed(numbers: Value, rules: Sequence[ColumnRule]) -> Value:
    """Do what the rules do to doubles. There is a rule for each column of `numbers`, or one for all."""
    text_rule = rules[0].text_rule
    for missing in text_rule.missing_values(pa.float64()) if text_rule else []:
        is_number = np.array([rule.type != "boolean" for rule in rules])
        numbers = numbers.replace(numbers.equals(np.where(is_number, missing.as_py(), np.nan)), np.nan)
    is_float32 = np.array([rule.type == "float32" for rule in rules])
    if is_float32.any():
        rounded = numbers.astype(np.float32).astype(np.float64)
        numbers = numbers.replace((abs(rounded) < np.inf) & is_float32, rounded)
    if any(len(rule.known_fractions) for rule in rules):
        numbers = _snapped(numbers, [rule.known_fractions for rule in rules])
    return numbers


def _snapped(numbers: Value, known: Sequence[np.ndarray]) -> Value:
    """Do what `snap_to_known` does."""
    known = [own if len(own) else np.array([np.nan]) for own in known]
    above_midpoints = [np.minimum(np.nextafter(own[:-1] / 2 + own[1:] / 2, np.inf), own[1:]) for own in known]
    nearest = boundaries_reached(above_midpoints, numbers) + offsets_of(np.array(list(map(len, known))))[:-1]
    fractions = np.concatenate(known)
    fraction = nearest.take_from(fractions)
    is_near = abs(numbers - fraction) <= nearest.take_from(parser_tolerance(fractions))
    is_near |= numbers.equals(nearest.take_from(nearest_float32(fractions)))
    return numbers.replace(is_near & (numbers > numbers.floor()), fraction)


def conformed_times(seconds: Value, rule: ColumnRule) -> Value:
    for missing in rule.text_rule.missing_values(pa.timestamp("us")) if rule.text_rule else []:
        seconds = seconds.replace(seconds.equals(missing.value / 1e6), np.nan)
    return seconds


def part_of(seconds: Value, part: str) -> Value:
    """Compute a calendar part, such as the month, from seconds since 1970.

    The Gregorian calendar repeats every 400 years, so a table of the months' first days in one cycle serves all dates.
    """
    days = (seconds / DAY).floor()
    if part == "days":
        return days
    if part == "hour":
        return ((seconds - days * DAY) / 3600).floor()
    if part == "weekday":
        return _remainder(days + FIRST_WEEKDAY, 7)
    day_of_cycle = _remainder(days, CYCLE_DAYS)
    starts = np.array(MONTH_STARTS)
    month = boundaries_reached([starts[1:]], day_of_cycle)
    if part == "day":
        return day_of_cycle - month.take_from(starts) + 1
    months = month.astype(np.float64) + (days / CYCLE_DAYS).floor() * len(starts)
    return _remainder(months, 12) + 1 if part == "month" else (months / 12).floor() + 1970


def _remainder(numbers: Value, divisor: float) -> Value:
    return numbers - (numbers / divisor).floor() * divisor


def scaled(numbers: Value, feature: Numeric, moments: Moments) -> Value:
    """Do what `Numeric` does. The moments are arrays, with an entry for each column."""
    when_missing = feature._scaled(np.full(np.shape(moments.mean), np.nan), moments)
    numbers = numbers.replace(numbers.equals(np.inf), moments.high).replace(numbers.equals(-np.inf), moments.low)
    if feature.scale == "raw":
        result = numbers.clip(-FLOAT32_MAX, FLOAT32_MAX)
    else:
        logged = signed_log(numbers) if feature.scale == "log" else numbers
        result = ((logged - moments.mean) / moments.deviation).clip(*feature._limits(moments))
        margin = sentinel_margin(moments.low, moments.high)
        is_huge = abs(numbers) >= MIN_SENTINEL
        with np.errstate(over="ignore"):
            result = result.replace(is_huge & (numbers < moments.low - margin), -MAX_DEVIATIONS)
            result = result.replace(is_huge & (numbers > moments.high + margin), MAX_DEVIATIONS)
    return result.astype(np.float32).replace(numbers.is_nan(), when_missing)


def signed_log(numbers: Value) -> Value:
    """Compute sign(x) log(1 + |x|). ONNX has no log1p, so this corrects for the rounding of the sum."""
    sums = abs(numbers) + 1
    return (sums.op("Log") * (numbers / (sums - 1))).replace(sums.equals(1), numbers)


def positions(numbers: Value, knots: Sequence[np.ndarray]) -> Value:
    """Do what `Piecewise` does, with the knots of each column."""
    low, high, boundaries, starts, widths, counts, _ = zip(*map(pieces_of, knots), strict=True)
    within = (numbers / 2).clip(low, high)
    piece = boundaries_reached(boundaries, within)
    index = piece + offsets_of(np.array(counts))[:-1]
    share = (within - index.take_from(np.concatenate(starts))) / index.take_from(np.concatenate(widths))
    return ((piece.astype(np.float64) + share) / counts).astype(np.float32).replace(numbers.is_nan(), MISSING_POSITION)
