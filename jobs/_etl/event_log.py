"""Check an event log's columns, and convert its users and times to one form, whatever their types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from tensorspan.bridge._arrow.lists import is_string

from .._base.errors import JobError
from .._config.settings import Events
from .._io.finite import is_number
from .._io.table import Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_EVENTS_PER_USER = 1_000_000
DOUBLES_PER_TIME = 2


def checked_log(table: Table, events: Events, weight: str | None) -> DataFrame:
    """Check the log, and return a checkpointed DataFrame of `user`, `item`, `time` and `weight`.

    `user` is the 64-bit key that `value_keys` gives the id. `time` is an array of doubles that sorts as the time
    columns do. Without a column of weights, each is 1.
    """
    names = {"user": events.user, "item": events.item}
    ids = {role: id_sql(table, role, name) for role, name in names.items()}
    fractions = [role for role, name in names.items() if is_fractional(table.arrow_types[name])]
    times = [part for name in events.times for part in _as_doubles(table, name)]
    log = table.frame.selectExpr(
        f"{key_sql(ids['user'])} AS user",
        f"{ids['item']} AS item",
        f"array({', '.join(times)}) AS time",
        f"float({_checked_column(table, 'weight', weight) if weight else 1}) AS weight",
        *(
            f"IF({ids[role]} IS NULL, {_checked_column(table, role, names[role])}, NULL) AS odd_{role}"
            for role in fractions
        ),
    )
    log = log.localCheckpoint()
    for role in fractions:
        for (value,) in log.select(f"odd_{role}").dropna().take(1):
            raise JobError(
                f"the events' {role} {names[role]!r} of {table.source} holds {value}, "
                "which is not an exact whole number. Correct such rows, or cast the column to text."
            )
    _check_counts(log, table, events)
    if weight:
        _check_weights(log, weight)
    return log.select("user", "item", "time", "weight")


def id_sql(table: Table, role: str, name: str) -> str:
    """Return SQL for the id of a user or an item, as text or an integer. It is null for an inexact number."""
    column = _checked_column(table, role, name)
    if not is_fractional(table.arrow_types[name]):
        return column
    whole = f"try_cast({column} AS BIGINT)"
    return f"IF({column} = {whole} AND abs({column}) < {2**53}, {whole}, NULL)"


def key_sql(id: str) -> str:
    return f"IF({id} IS NULL, NULL, xxhash64(CAST({id} AS STRING)))"


def is_fractional(type: pa.DataType) -> bool:
    """Return whether a type is a float or a decimal, in which pandas and spreadsheets often store whole numbers."""
    return is_number(type) and not pa.types.is_integer(type)


def _checked_column(table: Table, role: str, name: str) -> str:
    """Check that a column's type suits its role, and return SQL for the column, with null in place of NaN."""
    column = table.column(name, f"for the events' {role}")
    type = table.arrow_types[name]
    is_time = pa.types.is_date(type) or pa.types.is_timestamp(type)
    is_allowed = is_time if role == "time" else role != "weight" and is_string(type)
    if not (is_number(type) or is_allowed) and not table.frame.isEmpty():
        expected = {"time": "a number, a date or a timestamp", "weight": "a number"}.get(role, "a whole number or text")
        actual = table.type_of(name).simpleString()
        raise JobError(f"the events' {role} {name!r} of {table.source} must be {expected}, and is {actual}. Cast it.")
    return f"IF(isnan({column}), NULL, {column})" if pa.types.is_floating(type) else column


def _as_doubles(table: Table, name: str) -> tuple[str, str]:
    """Return SQL for a time as two doubles, the nearest one and the remainder, so that nanoseconds keep their order.

    Dates and timestamps both become seconds since 1970, so a later log may have its times in another type.
    """
    column = _checked_column(table, "time", name)
    type = table.type_of(name).simpleString()
    midnight = f"unix_date(CAST({column} AS DATE)) * 86400L"
    if type == "date":
        return f"double({midnight})", "0D"
    if type == "timestamp":
        return f"unix_micros({column}) / 1000000D", "0D"
    if type == "timestamp_ntz":  # A cast to TIMESTAMP would depend on the session's zone.
        minute = f"{midnight} + hour({column}) * 3600 + minute({column}) * 60"
        return f"(({minute}) * 1000000 + bigint(extract(SECOND FROM {column}) * 1000000)) / 1000000D", "0D"
    if type == "bigint" or type.startswith("decimal"):
        return f"double({column})", f"coalesce(double({column} - try_cast(double({column}) AS {type})), 0D)"
    return f"double({column}) + 0D", "0D"  # The sum turns -0.0 into 0.0.


def _check_counts(log: DataFrame, table: Table, events: Events) -> None:
    """Raise `JobError` if the log is empty, if a value is missing, or if one user has too many events."""
    required = {"user": f"user {events.user!r}", "item": f"item {events.item!r}"}
    for index, name in enumerate(events.times):
        required[f"time[{index * DOUBLES_PER_TIME}]"] = f"time {name!r}"
    by_user = ", ".join(f"count_if({sql} IS NULL) AS missing{index}" for index, sql in enumerate(required))
    totals = ", ".join(f"sum(missing{index})" for index in range(len(required)))
    query = f"SELECT max(events), {totals} FROM (SELECT count(*) AS events, {by_user} FROM {{log}} GROUP BY user)"
    max_events, *missing = log.sparkSession.sql(query, log=log).collect()[0]
    if max_events is None:
        raise JobError(f"{table.source} is empty: it has columns, and no rows.")
    for column, rows in zip(required.values(), missing, strict=True):
        if rows:
            raise JobError(f"the events' {column} is missing in {rows:,} row(s). Fill it in, or remove those rows.")
    if max_events > MAX_EVENTS_PER_USER:
        raise JobError(
            f"one user has {max_events:,} events, and the limit is {MAX_EVENTS_PER_USER:,}. Filter such users out."
        )


def _check_weights(log: DataFrame, name: str) -> None:
    is_wrong = "weight IS NULL OR weight < 0 OR weight = float('inf')"
    wrong, largest = log.selectExpr(f"count_if({is_wrong})", "max(weight)").collect()[0]
    if wrong:
        raise JobError(
            f"the events' weight {name!r} is missing, negative or too large in {wrong:,} row(s). Correct those rows."
        )
    if not largest:
        raise JobError(f"the events' weight {name!r} is 0 in every row, so there is nothing to learn. Correct it.")
