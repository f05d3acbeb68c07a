"""Choose the cut-offs for a split by time if the config gives none, so that the newest rows are held out."""

from __future__ import annotations

import functools

import numpy as np
import pyarrow as pa

from .._base.errors import JobError
from .._config.settings import DEFAULT_SHARE, Split
from .sample import sampled_indices
from .sets import DataSplits, PieceRows
from .split import TEST
from .times import CutOff, CutOffLiteral, as_written, cut_off, positions

SAMPLE_ROWS = 1 << 16


def newest_cut_offs(
    sets: DataSplits, type: pa.DataType, split: Split, parent: Split | None, has_test: bool
) -> list[CutOffLiteral]:
    """Return the values at which the validation set and, if there are enough distinct times, the test set begin.

    Each set gets about a tenth of the rows, and equal times stay together. In a warm start, no row older than the
    `parent`'s validation set is held out, since the parent may have trained on it.
    """
    assert split.time is not None
    times, is_time = _sampled_times(sets)
    if not len(times):
        raise JobError(
            f"the split's column {split.time!r} holds neither numbers nor times such as 2024-01-31. "
            'Name its pattern with date_format under [data], such as "d/M/yyyy", or cast it.'
        )
    starts = np.unique(times)[1:]
    if parent is not None and parent.time == split.time and parent.valid is not None:
        starts = starts[starts >= cut_off(parent.valid, type, split.time).value]
    if not len(starts):
        raise JobError(
            f"the split's column {split.time!r} has no newer value than that of the rows to train on, so no rows "
            'can be held out by time. Give later rows with --valid, or split at random with time = "" under [split].'
        )

    shares = 1 - np.searchsorted(times, starts) / len(times)  # the share of the rows at or after each start
    if not has_test or len(starts) == 1:
        chosen = [np.abs(shares - DEFAULT_SHARE).argmin()]
    else:
        valid = np.abs(shares[:-1] - 2 * DEFAULT_SHARE).argmin()
        chosen = [valid, valid + 1 + np.abs(shares[valid + 1 :] - shares[valid] / 2).argmin()]
    return [as_written(CutOff(float(starts[index]), is_time), type) for index in chosen]


def _sampled_times(sets: DataSplits) -> tuple[np.ndarray, bool]:
    """Return a sample of the split column as sorted doubles, and whether they are times rather than plain numbers."""
    table = sets.tables[0]
    assert table.splitter.column is not None
    sample = functools.partial(_sample_positions, table.splitter.column, SAMPLE_ROWS / table.counted_rows)
    as_times, as_numbers = np.hstack(sets.first.map(sample))
    is_time = bool(np.isfinite(as_times).any())
    times = as_times if is_time else as_numbers
    return np.sort(times[np.isfinite(times)]), is_time


def _sample_positions(column: str, probability: float, rows: PieceRows) -> np.ndarray:
    """Sample a piece's values of the split column. Return them as `(2, n)`: read as times, and read as numbers."""
    values = rows.columns[column].take(sampled_indices(rows, probability * (rows.sets <= TEST))).rows()
    return np.stack([positions(values, as_times=True), positions(values, as_times=False)])
