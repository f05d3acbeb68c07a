"""Cut the training rows into ordered folds, which differ from each other as the held-out rows differ from them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from .sample import sampled_indices
from .sets import DataSplits, PieceRows
from .split import TRAIN, Splitter, uniform_draws
from .times import positions

FOLDS = 32
SAMPLE_ROWS = 1 << 16


@dataclass(frozen=True)
class Folds:
    """The rule that gives each row its fold. In a split by time, `starts` has the times at which later folds begin."""

    splitter: Splitter
    starts: np.ndarray | None = None

    def of(self, rows: PieceRows) -> np.ndarray:
        """Return each row's fold. Equal times share one, and so do rows that the split keeps together."""
        if self.starts is not None:
            return self.starts.searchsorted(_times(self.splitter, rows), "right")
        if self.splitter.column is None:
            keys = rows.hashes.shared_by(self.splitter.copies)
        else:
            keys = rows.columns[self.splitter.column].row_keys()
        return (uniform_draws(keys, b"fold") * FOLDS).astype(np.int64)


def folds_of(sets: DataSplits, training_rows: int) -> Folds:
    """Return the folds of the first table, which are about equally large."""
    splitter = sets.tables[0].splitter
    if not splitter.starts:
        return Folds(splitter)
    sample = functools.partial(_sample_times, splitter, SAMPLE_ROWS / training_rows)
    times = np.sort(np.concatenate(sets.first.map(sample)))
    return Folds(splitter, times[np.arange(1, FOLDS) * len(times) // FOLDS])


def _times(splitter: Splitter, rows: PieceRows) -> np.ndarray:
    assert splitter.column is not None
    column = rows.columns[splitter.column]
    return column.by_row(positions(column.values, splitter.starts[0].is_time))


def _sample_times(splitter: Splitter, probability: float, rows: PieceRows) -> np.ndarray:
    return _times(splitter, rows)[sampled_indices(rows, probability * (rows.sets == TRAIN))]
