"""Assign each row to a set by its rank, its group or its time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn
from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._base.hashing import hash_longs, hash_word, seeds

from .._config.config import Config
from .._io.table import Table
from .ranks import RowHashes
from .times import CutOff, cut_off, has_reached, positions

NAMES = ("train", "valid", "test")
TRAIN = 0
VALID = 1
TEST = 2
NO_TIME = 3  # The row lacks a time to split by.
LEFT_OUT = 4  # The row's weight is 0, or it is a negative that downsampling drops.


class Stratum(NamedTuple):
    """The rows in which a label has `value`, or any value if that is None.

    `starts` has the ranks at which the stratum's validation rows and test rows begin.
    """

    label: int
    value: int | None
    starts: tuple[int, ...] = ()

    def rows(self, labels: np.ndarray) -> np.ndarray:
        column = labels.reshape(len(labels), -1)[:, self.label]
        return ~np.isnan(column) if self.value is None else column == self.value


@dataclass(frozen=True)
class Splitter:
    """The rule that assigns each row to a set.

    All rows go to `whole_set` if that is given. Otherwise `starts` are cut-offs in the time `column`, if there are any.
    Otherwise the validation and test sets get their `shares` at random, by a hash of `column` or by rank. Each block of
    `copies` equal rows shares a rank, and `strata` override the assignment by rank.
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
        """Return each row's set, as one of the constants from `TRAIN` to `LEFT_OUT`."""
        if self.whole_set is not None:
            sets = np.full(len(labels), self.whole_set)
        elif self.column is None:
            sets = self._sets_by_rank(ranks.shared_by(self.copies), labels)
        elif self.starts:
            sets = columns[self.column].by_row(_sets_by_time(columns[self.column].values, self.starts))
        else:
            sets = self._sets_by_hash(columns[self.column].row_keys())
        if not self.has_own_test:
            sets[sets == TEST] = TRAIN
        if self.negatives < 1:
            is_dropped = uniform_draws(ranks.shared_by(1), b"negatives") >= self.negatives
            sets[~labels & (sets == TRAIN) & is_dropped] = LEFT_OUT
        return sets

    def _sets_by_rank(self, ranks: np.ndarray, labels: np.ndarray) -> np.ndarray:
        sets = self._sets_by_hash(ranks)
        for stratum in self.strata:
            rows = stratum.rows(labels)
            sets[rows] = np.searchsorted(stratum.starts, ranks[rows], "right")
        return sets

    def _sets_by_hash(self, keys: np.ndarray) -> np.ndarray:
        """Assign each key to a set by its hash, with the probabilities in `shares`."""
        valid, test = self.shares
        draws = uniform_draws(keys, b"split")
        sets = np.where(draws < test + valid, VALID, TRAIN)
        sets[draws < test] = TEST
        return sets


def splitter_for(table: Table, config: Config) -> Splitter:
    """Return the splitter for the main table. Until a split by time has its cut-offs, all rows are training rows."""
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
    """Return an unused column name for the parsed split times, or None unless `date_format` must parse them."""
    name = config.split.time
    if name is None or config.data.date_format is None or not is_string(table.arrow_types[name]):
        return None
    return f"{max(table.names, key=len)} as time"


def uniform_draws(keys: np.ndarray, purpose: bytes) -> np.ndarray:
    """Hash each key to a uniform number in [0, 1). Each `purpose` gives independent numbers."""
    return (hash_word(purpose, hash_longs(keys, seeds(len(keys)))) >> np.uint64(11)) / 2.0**53


def _sets_by_time(times: pa.Array, starts: tuple[CutOff, ...]) -> np.ndarray:
    sets = np.full(len(times), TRAIN)
    for later_set, start in enumerate(starts, VALID):
        sets[has_reached(times, start)] = later_set
    sets[np.isnan(positions(times, starts[0].is_time))] = NO_TIME
    return sets
