"""Collect a sample of a table's rows on the driver. It is drawn by the rows' ranks, so partitioning can't change it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorspan.bridge.internal import PackedRows, as_doubles, records

from .._io.finite import is_number
from .sets import DataSplits, PieceRows
from .split import uniform_draws

SAMPLE_ROWS = 1024

SamplingRates = Callable[[PieceRows], np.ndarray]  # gives each row's probability of being sampled


def sample_of(sets: DataSplits, names: Sequence[str], chances: SamplingRates) -> np.ndarray:
    """Return the sampled rows as a structured array, sorted by `rank`.

    The field `labels` has an entry for each label, and `keys` and `numbers` have one for each column in `names`. A key
    is 0 for a missing value. A number is NaN for a value that is missing or isn't numeric.
    """
    labels = max(len(sets.tables[0].targets.labels), 1)
    shape = (len(names),)
    dtype = np.dtype([("rank", "i8"), ("labels", "f8", (labels,)), ("keys", "i8", shape), ("numbers", "f8", shape)])
    parts = sets.first.flow(functools.partial(_drawn_rows, names, chances, dtype), dtype).collect()
    sample = np.concatenate([records(dtype, 0), *(part.rows for part in parts)])
    return sample[np.argsort(sample["rank"])]


def sampled_indices(rows: PieceRows, chances: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that are sampled, given each row's probability."""
    return np.flatnonzero(uniform_draws(rows.ranks, b"sample") < chances)


def _drawn_rows(names: Sequence[str], chances: SamplingRates, dtype: np.dtype, rows: PieceRows) -> Iterator[PackedRows]:
    indices = sampled_indices(rows, chances(rows))
    labels = rows.targets["label"].reshape(rows.piece.rows, -1)[indices]
    sample = records(dtype, len(indices), rank=rows.ranks[indices], labels=labels, numbers=np.nan)
    for index, name in enumerate(names):
        column = rows.columns[name].take(indices)
        sample["keys"][:, index] = column.row_keys()
        if is_number(column.values.type):
            sample["numbers"][:, index] = as_doubles(column.rows())
    yield PackedRows(sample, np.zeros(len(indices), np.int32))
