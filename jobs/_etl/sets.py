"""The train, valid and test sets: their rows, computed once, counted and checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from .._base.errors import JobError
from .._config.config import Config
from .._reading.table import Table
from .._store.records import Classes
from .labels import target_columns
from .split import NO_SET, ORDER, downsampled, ranked, set_of

HASHED_AS = {"weight": pa.float64(), "group": pa.int64()}


class RowSet(NamedTuple):
    """`frame` has the features' columns as `f<i>`, the target's columns, and the `ORDER` columns."""

    frame: DataFrame
    rows: int
    positives: int | None


def assign_rows(
    table: Table, classes: Classes | None, columns: Sequence[str], config: Config, whole_set: str | None = None
) -> DataFrame:
    """A `RowSet`'s columns, and `set`. All rows go to `whole_set` if it is given, and else as the config says."""
    if config.data.valid:  # no rows are split off
        whole_set = whole_set or "train"
    split_key = None if whole_set else config.split.by or config.split.time
    names = [*columns, split_key] if split_key else columns
    target = target_columns(table, config, classes)

    picked = [F.col(table.column(name, "for a feature")).alias(f"f{index}") for index, name in enumerate(names)]
    content = [(f"f{index}", table.arrow_types[name]) for index, name in enumerate(names)]
    key_column = content[-1] if split_key else None
    content += [(name, type) for name, type in HASHED_AS.items() if name in target]
    frame = ranked(table.frame.select(*picked, *target.values()), content)

    if whole_set:
        membership = F.lit(whole_set)
    else:
        membership = set_of(config.split, key_column)
        if config.data.test:  # the test rows come from elsewhere
            membership = F.when(membership == "test", "train").otherwise(membership)
    return downsampled(frame.select("*", membership.alias("set")), config.split.negatives)


@contextlib.contextmanager
def persisted_sets(frames: Sequence[DataFrame], config: Config, has_classes: bool) -> Iterator[dict[str, RowSet]]:
    """From the results of `assign_rows`, the sets that the config asks for, in the order train, valid, test."""
    with contextlib.ExitStack() as stack:
        found = {}
        for frame in frames:
            stack.callback(frame.persist(StorageLevel.DISK_ONLY).unpersist)
            positive = F.count_if("label") if has_classes else F.lit(None)
            for name, rows, positives in frame.groupBy("set").agg(F.count("*"), positive).collect():
                found[name] = RowSet(frame.where(F.col("set") == name), rows, positives)
        if NO_SET in found:
            raise JobError(
                f"the split's column {config.split.time!r} is missing in {found[NO_SET].rows:,} row(s). Fill it in."
            )
        names = ["train", "valid", "test"] if _has_test_set(config) else ["train", "valid"]
        if has_classes and config.split.by is None and config.split.time is None and not config.data.valid:
            split_off = [name for name in names if name != "test" or not config.data.test]
            found |= _with_positives_dealt_out(frames[0], split_off, found, config)
        for name in names:
            _check_set(name, found.get(name), has_classes)
        yield {name: found[name] for name in names}


def _with_positives_dealt_out(
    frame: DataFrame, names: Sequence[str], found: Mapping[str, RowSet], config: Config
) -> dict[str, RowSet]:
    """If chance has left a set without a positive row, and there are enough for all, each set gets its share."""
    by_chance = [found.get(name, RowSet(frame, 0, 0)) for name in names]
    total = sum(rows.positives or 0 for rows in by_chance)
    valid_share, test_share = config.split.shares
    counts = {"valid": max(1, round(valid_share * total))}
    if "test" in names:
        counts["test"] = max(1, round(test_share * total))
    counts["train"] = total - sum(counts.values())
    if all(rows.positives for rows in by_chance) or counts["train"] < 1:
        return {}
    positives = frame.where("label").select("*", F.row_number().over(Window.orderBy(*ORDER)).alias("number"))
    sets = {}
    dealt = 0
    for name, rows in zip(names, by_chance, strict=True):
        own = positives.where(F.col("number").between(dealt + 1, dealt + counts[name])).drop("number")
        negatives = frame.where(~F.col("label") & (F.col("set") == name))
        sets[name] = RowSet(negatives.union(own), rows.rows - (rows.positives or 0) + counts[name], counts[name])
        dealt += counts[name]
    return sets


def _has_test_set(config: Config) -> bool:
    if config.data.test or config.data.valid:
        return bool(config.data.test)
    if config.split.time:
        return config.split.test is not None
    return config.split.shares[1] > 0


def _check_set(name: str, found: RowSet | None, has_classes: bool) -> None:
    rows = found.rows if found else 0
    positives = (found and found.positives) or 0
    if has_classes and not 0 < positives < rows:
        problem = f"{rows:,} row(s), {positives:,} of them positive, and needs both classes"
    elif not rows:
        problem = "no rows"
    else:
        return
    raise JobError(f"the {name} set has {problem}. Give more data, or change [split] in the config.")
