"""Which of a label's two values is the positive one."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from pyspark.sql import functions as F

from ._errors import JobError
from ._table import Table

PAIRS = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")]
SHOWN = 6


class Classes(NamedTuple):
    """The canonical texts of the two values."""

    negative: str
    positive: str


def label_text(table: Table, label: str) -> Any:
    """The label in lower case, without spaces around it, and with 1.0, 1,0 and +1 as 1."""
    text = F.lower(F.trim(F.col(table.column(label, "for the label")).cast("string")))
    return F.regexp_replace(F.when(~text.isin("", "nan"), text), r"^\+?(-?\d+)([.,]0*)?$", "$1")


def find_classes(table: Table, label: str, positive: Any, known: Classes | None = None) -> Classes:
    """Check every label. `known` are the classes of the training data, for a second table."""
    grouped = table.frame.groupBy(label_text(table, label).alias("value")).count()
    counts = dict(grouped.orderBy(F.col("value").isNotNull(), F.desc("count"), "value").take(SHOWN + 1))
    where = f"the label {label!r} of {table.source}"
    if not counts:
        raise JobError(f"{table.source} is empty: it has columns, and no rows.")
    if None in counts:
        raise JobError(f"{where} is missing in {counts[None]:,} row(s). Fill it in, or remove those rows.")
    listed = ", ".join(f"{value!r} in {count:,} row(s)" for value, count in list(counts.items())[:SHOWN])
    if len(counts) == 1:
        raise JobError(f"{where} has only one class: {listed}. Training and AUC need rows of both.")
    if len(counts) > 2:
        raise JobError(
            f"{where} must have two values, and has {listed}{', ...' * (len(counts) > SHOWN)}. Correct the others."
        )
    if known and set(known) == set(counts):
        return known
    if positive is not None:
        wanted = re.sub(r"^\+?(-?\d+)([.,]0*)?$", r"\1", str(positive).strip().lower())
        if wanted not in counts:
            raise JobError(f"the positive value {positive!r} doesn't occur in {where}, which has {listed}.")
        if not known:
            return Classes(next(value for value in counts if value != wanted), wanted)
    elif pair := next((pair for pair in PAIRS if set(pair) == set(counts)), None):
        return Classes(*pair)
    fix = (
        f"The training data has {known.negative!r} and {known.positive!r}."
        if known
        else "Say which is positive, with --positive."
    )
    raise JobError(f"{where} has {listed}. {fix}")
