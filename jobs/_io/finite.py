"""Check a column that must hold a finite number in every row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn
from tensorspan.bridge._arrow.numbers import as_doubles

from .._base.errors import JobError

LARGEST = 3e38  # just below the largest float32


class NumberStats(NamedTuple):
    """Mergeable statistics of a numeric column.

    `wrong` counts the rows with an invalid number, and `example` is the smallest such number. The other fields describe
    the valid numbers that aren't 0.
    """

    wrong: int = 0
    example: str | None = None
    nonzero: int = 0
    total: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf


def is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def summarize(column: DictionaryColumn, least: float, may_be_missing: bool = False) -> NumberStats:
    """Compute a column's statistics. Numbers from `least` to `LARGEST` are valid, and NaN if `may_be_missing`."""
    values = as_doubles(column.values)
    counts = column.counts()
    is_valid = (values >= least) & (values <= LARGEST)
    is_wrong = ~is_valid & ~np.isnan(values) if may_be_missing else ~is_valid
    examples = column.values.filter(pa.array(is_wrong)).drop_null().sort()
    is_nonzero = is_valid & (values != 0)
    return NumberStats(
        wrong=int(counts[is_wrong].sum()),
        example=str(examples[0].as_py()) if len(examples) else None,
        nonzero=int(counts[is_nonzero].sum()),
        total=float((values[is_nonzero] * counts[is_nonzero]).sum()),
        lowest=float(values[is_nonzero].min(initial=math.inf)),
        highest=float(values[is_nonzero].max(initial=-math.inf)),
    )


def merge_number_stats(parts: Sequence[NumberStats]) -> NumberStats:
    wrong, examples, nonzero, totals, lowest, highest = zip(NumberStats(), *parts, strict=True)
    example = min(filter(None, examples), key=lambda text: np.nan_to_num(float(text), nan=math.inf), default=None)
    return NumberStats(sum(wrong), example, sum(nonzero), math.fsum(totals), min(lowest), max(highest))


def check_numbers(numbers: NumberStats, where: str, bound: str = "") -> None:
    if numbers.wrong:
        raise JobError(
            f"{where} must be a finite number{bound}, and isn't in {numbers.wrong:,} row(s), such as "
            f"{numbers.example or 'a missing one'}. Correct those, or remove them."
        )
