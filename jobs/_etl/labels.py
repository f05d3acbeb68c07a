"""What a job learns to predict: the label, and each row's weight and group."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from pyspark.sql import functions as F

from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import Data
from .._reading.table import Table
from .profile import is_number, value_key

PAIRS = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")]
SHOWN = 6
BY_CHANCE = 10  # among so few numbers, one may well be the sum of the others
LARGEST = 3e38  # of what float32 holds


class Classes(NamedTuple):
    """The canonical texts of the two values."""

    negative: str
    positive: str


def target_wants(data: Data) -> dict[str, str]:
    """How files must read these columns. The group's may be a feature's too, so it is left to that."""
    wants = {data.weight: "number", data.label: "text" if data.task == "binary" else "number"}
    return {name: want for name, want in wants.items() if name}


def checked_target(table: Table, data: Data, console: Console, known: Classes | None = None) -> Classes | None:
    """Check every label and weight, and find the classes of a binary label. `known` are the training data's."""
    if data.weight:
        _check_numbers(table, data.weight, "weight", least=0)
    if data.label and data.task == "regression":
        for value in _totals(_check_numbers(table, data.label, "label", least=-LARGEST)):
            console.warn(
                f"the label {data.label!r} of {table.source} is {value} in one row, the sum of all other rows. "
                "If that is a row of totals, remove it."
            )
    return find_classes(table, data.label, data.positive, known) if data.label and data.task == "binary" else None


def target_columns(table: Table, data: Data, classes: Classes | None) -> dict[str, Any]:
    """`label`, a boolean or a double; and if the config has them, `weight`, a double, and `group`, a 64-bit key."""
    if data.label is None:
        columns = {"label": F.lit(True)}
    elif classes:
        columns = {"label": _label_text(table, data.label) == classes.positive}
    else:
        columns = {"label": F.col(table.column(data.label, "for the label")).cast("double")}
    if data.weight:
        columns["weight"] = F.col(table.column(data.weight, "for the weight")).cast("double")
    if data.group:
        column, type = table.column(data.group, "for the group"), table.arrow_types[data.group]
        columns["group"] = F.expr(f"coalesce({value_key(column, type)}, 0L)")
    return {name: column.alias(name) for name, column in columns.items()}


def _check_numbers(table: Table, name: str, role: str, least: float) -> Any:
    """The same pass gives the `count`, `sum`, `min` and `max` of those that aren't 0."""
    column, where = F.col(table.column(name, f"for the {role}")), f"the {role} {name!r} of {table.source}"
    if not is_number(table.arrow_types[name]):
        raise JobError(f"{where} must be a number, and is {table.type_of(name).simpleString()}. Cast it.")
    wrong = ~F.coalesce(column.cast("double").between(least, LARGEST), F.lit(False))
    nonzero = F.nullif(column.cast("double"), F.lit(0.0))
    found = table.frame.agg(
        F.count_if(wrong).alias("wrong"),
        F.min(F.when(wrong, column)).alias("example"),
        *(getattr(F, statistic)(nonzero).alias(statistic) for statistic in ("count", "sum", "min", "max")),
    ).first()
    if count := found.wrong:
        raise JobError(
            f"{where} must be a finite number{', at least 0' * (least == 0)}, and isn't in {count:,} row(s), such as "
            f"{'a missing one' if found.example is None else found.example}. Correct those, or remove them."
        )
    return found


def _totals(numbers: Any) -> list[float]:
    """Those that are the sum of all others. A spreadsheet's row of totals is valid, and would outweigh the rest."""
    extremes = (numbers["min"], numbers["max"]) if numbers["count"] > BY_CHANCE else ()
    return [value for value in extremes if math.isclose(2 * value, numbers["sum"], rel_tol=1e-6)]


def _label_text(table: Table, label: str) -> Any:
    """The label in lower case, without spaces around it, and with 1.0, 1,0 and +1 as 1."""
    text = F.lower(F.trim(F.col(table.column(label, "for the label")).cast("string")))
    return F.regexp_replace(F.when(~text.isin("", "nan"), text), r"^\+?(-?\d+)([.,]0*)?$", "$1")


def find_classes(table: Table, label: str, positive: Any, known: Classes | None = None) -> Classes:
    grouped = table.frame.groupBy(_label_text(table, label).alias("value")).count()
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
            f"{where} must have two values, and has {listed}{', ...' * (len(counts) > SHOWN)}. "
            "Correct the others or, to predict a number, pass --task regression."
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
