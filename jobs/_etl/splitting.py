"""Split a table's rows: rank them, then choose the time cut-offs and the handling of duplicates from the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from .._artifacts.run import StoredRun
from .._base.console import Console
from .._config.config import Config
from .._io.table import Table
from .duplicates import duplicate_block_size
from .newest_rows import newest_cut_offs
from .pieces import engine_for
from .ranks import DuplicateCounts, RowHashSpec, rank_rows
from .sets import Counts, DataSplits, SplitTable, stratify_and_count
from .split import TRAIN, splitter_for

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class SplitOutcome(NamedTuple):
    """A table's sets and their counts. `config` includes the cut-offs, if they were chosen here."""

    sets: DataSplits
    counts: Counts
    config: Config

    @property
    def training_rows(self) -> int:
        return int(self.counts[0].rows[TRAIN])


def rank(ingested: SplitTable, columns: Sequence[str], spark: SparkSession, hashes_weight: bool) -> DuplicateCounts:
    """Rank a table's rows by a hash of their targets, the given `columns` and the split's column."""
    split_by = [] if ingested.splitter.column is None else [ingested.splitter.column]
    spec = RowHashSpec(ingested.table, [*columns, *split_by], ingested.targets, hashes_weight)
    return rank_rows(engine_for(spark, [ingested.table]), spec)


def split_rows(
    table: Table, ingested: SplitTable, columns: Sequence[str], config: Config, earlier: StoredRun | None = None
) -> SplitOutcome:
    """Split the rows of `table`. `ingested` is its spilled form, and `columns` are those that the features read."""
    spark = table.frame.sparkSession
    duplicates = rank(ingested, columns, spark, earlier is not None and earlier.record.data.splits_by_weight)
    sets = DataSplits(engine_for(spark, [ingested.table]), [ingested])
    if config.split.time and config.split.valid is None:
        type = table.arrow_types[config.split.time]
        parent = earlier.config.split if earlier else None
        cut_offs = newest_cut_offs(sets, type, config.split, parent, has_test=not config.data.test)
        tables = config.tables
        tables["split"] |= zip(("valid", "test"), cut_offs, strict=False)
        config = config.with_defaults(tables)
        sets = sets.with_splitter(splitter_for(table, config))
    elif ingested.splitter.is_by_rank and duplicates.distinct < duplicates.rows:
        sets = sets.with_splitter(replace(ingested.splitter, copies=duplicate_block_size(sets, columns, duplicates)))
    return SplitOutcome(*stratify_and_count(sets, config), config)


def print_split(split: SplitOutcome, given: Config, console: Console) -> None:
    chosen = split.config.split
    if chosen != given.split:
        test = "" if chosen.test is None else f", and the test set at {chosen.test}"
        console.say(f"split by {chosen.time!r}: the validation set begins at {chosen.valid}{test}")
    if split.sets.tables[0].splitter.copies > 1:
        console.say("split: some rows are copies of others, and each stays in one set with its original")
