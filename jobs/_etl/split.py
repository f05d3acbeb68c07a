"""Give each row a set, by its rank, its group or its time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.hashing import hash_longs, hash_word, seeds
from tensorspan.bridge.internal import DictionaryColumn, is_string

from .._config.config import Config
from .._io.table import Table
from .ranks import RowHashes
from .times import CutOff, cut_off, has_reached, positions

NAMES = ("train", "valid", "test")
TRAIN = 0
VALID = 1
TEST = 2
NO_TIME = 3  # The row lacks a time to split by.
LEFT_OUT = 4  # The row has no weight, or is a negative one that downsampling drops.


class Stratum(NamedTuple):
    """The rows in which a label has a certain value, or any value, and the ranks at which their later sets begin."""

    label: int
    value: int | None
    starts: tuple[int, ...] = ()

    def rows(self, labels: np.ndarray) -> np.ndarray:
        column = labels.reshape(len(labels), -1)[:, self.label]
        return ~np.isnan(column) if self.value is None else column == self.value


@dataclass(frozen=True)
class Splitter:
    """The rule that gives each row its set.

    All rows go to `whole_set` if that is given. Otherwise `starts` are the cut-offs in `column` if there are any, or
    else `shares` are dealt out, by `column` or by rank. `copies` equal rows share a rank, and `strata` overrule it.
    """

    whole_set: int | None = None
    column: str | None = None
    starts: tuple[CutOff, ...] = ()
    shares: tuple[float, float] = (0, 0)
    has_own_test: bool = True
    negatives: float = 1.0
    copies: int = 1
    strata: tuple[Stratum, ...] = ()

    @property
    def is_by_rank(self) -> bool:
        return self.whole_set is None and self.column is None

    def sets(self, columns: Mapping[str, DictionaryColumn], ranks: RowHashes, labels: np.ndarray) -> np.ndarray:
        if self.whole_set is not None:
            sets = np.full(len(labels), self.whole_set)
        elif self.column is None:
            sets = self._sets_by_rank(ranks.shared_by(self.copies), labels)
        elif self.starts:
            sets = columns[self.column].by_row(_sets_by_time(columns[self.column].values, self.starts))
        else:
            sets = self._dealt_out(columns[self.column].row_keys())
        if not self.has_own_test:
            sets[sets == TEST] = TRAIN
        if self.negatives < 1:
            is_dropped = uniform_draws(ranks.shared_by(1), b"negatives") >= self.negatives
            sets[~labels & (sets == TRAIN) & is_dropped] = LEFT_OUT
        return sets

    def _sets_by_rank(self, ranks: np.ndarray, labels: np.ndarray) -> np.ndarray:
        sets = self._dealt_out(ranks)
        for stratum in self.strata:
            rows = stratum.rows(labels)
            sets[rows] = np.searchsorted(stratum.starts, ranks[rows], "right")
        return sets

    def _dealt_out(self, keys: np.ndarray) -> np.ndarray:
        valid, test = self.shares
        draws = uniform_draws(keys, b"split")
        return np.where(draws < test, TEST, np.where(draws < test + valid, VALID, TRAIN))


def splitter_for(table: Table, config: Config) -> Splitter:
    """Return the splitter of the table with the training rows. Until a split by time has cut-offs, all rows train."""
    split = config.split
    if config.data.valid:  # No rows are split off.
        return Splitter(TRAIN, negatives=split.negatives)
    has_own_test = not config.data.test
    if split.time is None:
        return Splitter(None, split.by, (), split.shares, has_own_test, split.negatives)
    column = parsed_time_column(table, config) or split.time
    if split.valid is None:
        return Splitter(TRAIN, column)
    given = [value for value in (split.valid, split.test) if value is not None]
    starts = tuple(cut_off(value, table.arrow_types[split.time], split.time) for value in given)
    return Splitter(None, column, starts, has_own_test=has_own_test, negatives=split.negatives)


def parsed_time_column(table: Table, config: Config) -> str | None:
    """Return a free name for the split's times as `date_format` reads them, if they are text and it is given."""
    name = config.split.time
    if name is None or config.data.date_format is None or not is_string(table.arrow_types[name]):
        return None
    return f"{max(table.names, key=len)} as time"


def uniform_draws(keys: np.ndarray, purpose: bytes) -> np.ndarray:
    """Return a number from 0 to 1 for each key."""
    return (hash_word(purpose, hash_longs(keys, seeds(len(keys)))) >> np.uint64(11)) / 2.0**53


def _sets_by_time(times: pa.Array, starts: tuple[CutOff, ...]) -> np.ndarray:
    sets = np.full(len(times), TRAIN)
    for later_set, start in enumerate(starts, VALID):
        sets[has_reached(times, start)] = later_set
    sets[np.isnan(positions(times, starts[0].is_time))] = NO_TIME
    return sets
