"""Sample a table's rows for the driver. They are drawn by their ranks, so partitioning can't change the sample."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorspan.bridge._arrow.numbers import as_doubles
from tensorspan.bridge._exchange.packed import records

from .._io.finite import is_number
from .sets import PieceRows
from .split import uniform_draws

SAMPLE_ROWS = 1024


def sampled_indices(rows: PieceRows, probabilities: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that are sampled, given each row's probability."""
    return np.flatnonzero(uniform_draws(rows.ranks, b"sample") < probabilities)


def sample_piece(rows: PieceRows, names: Sequence[str], probabilities: np.ndarray) -> np.ndarray:
    """Sample a piece's rows, as a structured array.

    The field `labels` has an entry for each label, and `keys` and `numbers` have one for each column in `names`. A key
    is 0 for a missing value. A number is NaN for a value that is missing or isn't numeric.
    """
    indices = sampled_indices(rows, probabilities)
    labels = rows.targets["label"].reshape(rows.piece.rows, -1)[indices]
    label_fields = [("labels", "f8", labels.shape[1:])]
    column_fields = [("keys", "i8", (len(names),)), ("numbers", "f8", (len(names),))]
    dtype = np.dtype([("rank", "i8"), *label_fields, *column_fields])
    sample = records(dtype, len(indices), rank=rows.ranks[indices], labels=labels, numbers=np.nan)
    for index, name in enumerate(names):
        column = rows.columns[name].take(indices)
        sample["keys"][:, index] = column.row_keys()
        if is_number(column.values.type):
            sample["numbers"][:, index] = as_doubles(column.rows())
    return sample


def merge_samples(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the pieces' samples, and sort the rows by rank."""
    sample = np.concatenate(samples)
    return sample[np.argsort(sample["rank"])]
