"""Check a column that must hold a finite number in every row."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from .._base.errors import JobError
from .table import Table

LARGEST = 3e38  # of what float32 holds


class NonZero(NamedTuple):
    """Of the numbers that aren't 0."""

    rows: int
    total: float
    lowest: float
    highest: float


def is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type))


def check_numbers(table: Table, name: str, role: str, least: float) -> NonZero:
    from pyspark.sql import functions as F

    column = F.col(table.column(name, f"for the {role}"))
    where = f"the {role} {name!r} of {table.source}"
    if not is_number(table.arrow_types[name]):
        raise JobError(f"{where} must be a number, and is {table.type_of(name).simpleString()}. Cast it.")
    wrong = ~F.coalesce(column.cast("double").between(least, LARGEST), F.lit(False))
    nonzero = F.nullif(column.cast("double"), F.lit(0.0))
    statistics = (F.count(nonzero), F.sum(nonzero), F.min(nonzero), F.max(nonzero))
    (found,) = table.frame.agg(F.count_if(wrong), F.min(F.when(wrong, column)), *statistics).collect()
    wrong_rows, example, *summary = found
    if wrong_rows:
        bound = ", at least 0" if least == 0 else ""
        shown = "a missing one" if example is None else example
        raise JobError(
            f"{where} must be a finite number{bound}, and isn't in {wrong_rows:,} row(s), such as {shown}. "
            "Correct those, or remove them."
        )
    return NonZero(*summary)
