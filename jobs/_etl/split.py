"""Give each row a set and a place in it, both from its content alone."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from .._base.errors import JobError
from .._config.settings import Split
from .._reading.finite import is_number
from .profile import value_key

ORDER = ("rank", "content", "check", "copy")
NO_SET = "none"  # of a row that lacks the time to split by


def ranked(frame: DataFrame, columns: Sequence[tuple[str, pa.DataType]]) -> DataFrame:
    """Add the `ORDER` columns, of which `rank` is evenly spread, from the `label` and `columns`.

    Equal rows are numbered, and so ranked apart. By their hash alone, all rows with some features and one label
    would land in one set and those with the other label in another, which wrecks a log with few distinct rows.
    """
    # Spark's hash skips nulls, so (null, a) and (a, null) would tie.
    label = "CAST(label AS BIGINT)" if dict(frame.dtypes)["label"] == "boolean" else value_key("label", pa.float64())
    keys = ", ".join([label, *(f"coalesce({value_key(column, type)}, 0L)" for column, type in columns)])
    hashed = frame.selectExpr("*", f"array({keys}) AS keys")
    hashed = hashed.selectExpr("*", "xxhash64(keys) AS content", "xxhash64(1, keys) AS check").drop("keys")
    numbered = hashed.selectExpr("*", "row_number() OVER (PARTITION BY content, check ORDER BY content) AS copy")
    return numbered.selectExpr("*", "xxhash64(content, copy) AS rank")


def set_of(split: Split, key: tuple[str, pa.DataType] | None) -> Column:
    """A column that says "train", "valid" or "test". `key` is the column and the type of `split.by` or `split.time`."""
    if split.time is not None:
        assert key is not None
        return _set_by_time(split, split.time, *key)
    share = _share("rank" if key is None else f"coalesce({value_key(*key)}, 0L)", "split")
    valid, test = split.shares
    return F.when(share < test, "test").when(share < test + valid, "valid").otherwise("train")


def _set_by_time(split: Split, name: str, column: str, type: pa.DataType) -> Column:
    time = _time_value(column, type)
    valid_from = _cut_off(split.valid, type, name)
    membership = F.when(time.isNull(), NO_SET)
    if split.test is not None:
        membership = membership.when(time >= _cut_off(split.test, type, name), "test")
    return membership.when(time >= valid_from, "valid").otherwise("train")


def downsampled(frame: DataFrame, negatives: float) -> DataFrame:
    if negatives == 1:
        return frame
    return frame.where(F.col("label") | (F.col("set") != "train") | (_share("rank", "negatives") < negatives))


def _share(key: str, purpose: str) -> Column:
    return F.expr(f"shiftrightunsigned(xxhash64({key}, '{purpose}'), 11) / 9007199254740992D")


def _time_value(column: str, type: pa.DataType) -> Column:
    return F.expr(f"IF(isnan({column}), NULL, {column})") if pa.types.is_floating(type) else F.col(column)


def _cut_off(value: Any, type: pa.DataType, name: str) -> Column:
    try:
        if pa.types.is_date(type):
            return F.lit(datetime.date.fromisoformat(value))
        if pa.types.is_timestamp(type):
            time = datetime.datetime.fromisoformat(value)
            if type.tz:
                return F.lit(time if time.tzinfo else time.replace(tzinfo=datetime.UTC))
            if not time.tzinfo:
                return F.lit(time.isoformat()).cast("timestamp_ntz")
        elif isinstance(value, str) != is_number(type):
            return F.lit(value)
    except (TypeError, ValueError):
        pass
    raise JobError(f"[split] has the cut-off {value!r}, and the column {name!r} is {type}. Give a value of that type.")
