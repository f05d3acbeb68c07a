"""Check a column that must hold a finite number in every row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge.internal import DictionaryColumn, as_doubles

from .._base.errors import JobError

LARGEST = 3e38  # of what float32 holds


class NumberStats(NamedTuple):
    """The rows whose number is wrong and the least of those, and figures of the other numbers that aren't 0."""

    wrong: int = 0
    example: str | None = None
    nonzero: int = 0
    total: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf


def is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def summarize(column: DictionaryColumn, least: float, may_be_missing: bool = False) -> NumberStats:
    values = as_doubles(column.values)
    counts = column.counts()
    is_right = (values >= least) & (values <= LARGEST)
    is_wrong = ~is_right & ~np.isnan(values) if may_be_missing else ~is_right
    examples = column.values.filter(is_wrong).drop_null().sort()
    used = is_right & (values != 0)
    return NumberStats(
        wrong=int(counts[is_wrong].sum()),
        example=str(examples[0].as_py()) if len(examples) else None,
        nonzero=int(counts[used].sum()),
        total=float((values[used] * counts[used]).sum()),
        lowest=float(values[used].min(initial=math.inf)),
        highest=float(values[used].max(initial=-math.inf)),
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
