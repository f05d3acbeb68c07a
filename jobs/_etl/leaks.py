"""Find label leaks in a sample of the training rows: columns that copy a label, with its values renamed or scaled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .labels import LabelColumn
from .sample import SAMPLE_ROWS, sample_piece
from .sets import PieceRows
from .split import TRAIN

MIN_ROWS = 20
MIN_MINORITY_ROWS = 5  # With fewer rows outside the commonest class, a column could match by chance.
MIN_ROWS_PER_VALUE = 3  # With fewer rows for each value, any column of distinct values would match any such label.
MAX_UNEXPLAINED_SHARE = 1e-6  # This share of unexplained variance allows for rounding, but not for noise.


def sample_for_leaks(
    labels: Sequence[LabelColumn], names: Sequence[str], training_rows: int, rows: PieceRows
) -> np.ndarray:
    """Sample a piece's training rows so that each class gets about equally many, and rare ones appear too."""
    probabilities = np.full(rows.piece.rows, SAMPLE_ROWS / training_rows)
    for label, codes in zip(labels, rows.targets["label"].reshape(rows.piece.rows, -1).T, strict=True):
        if label.classes:
            by_class = SAMPLE_ROWS / len(labels) / len(label.counts) / np.maximum(label.counts, 1)
            probabilities = np.maximum(probabilities, by_class.take(np.nan_to_num(codes).astype(np.intp), mode="clip"))
    return sample_piece(rows, names, probabilities * (rows.sets == TRAIN))


def copied_labels(sample: np.ndarray, labels: Sequence[LabelColumn], names: Sequence[str]) -> dict[str, str]:
    """Map each of the sample's columns, `names`, that copies a label to the name of that label."""
    copied: dict[str, str] = {}
    for label, values in zip(labels, sample["labels"].T, strict=True):
        rows = sample[~np.isnan(values)]
        values = values[~np.isnan(values)]
        for name, keys, numbers in zip(names, rows["keys"].T, rows["numbers"].T, strict=True):
            if _is_renamed(keys, values) or (label.want == "number" and _is_scaled(numbers, values)):
                copied.setdefault(name, label.name)
    return copied


def _is_renamed(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a column's keys map one-to-one to the label's values.

    A missing value may stand for one of the label's values, or be a gap in the copy, so both readings are tried.
    """
    is_present = keys != 0
    has_gaps = len(keys) < 2 * is_present.sum() < 2 * len(keys)
    return _is_one_to_one(keys, labels) or (has_gaps and _is_one_to_one(keys[is_present], labels[is_present]))


def _is_one_to_one(keys: np.ndarray, labels: np.ndarray) -> bool:
    _, firsts, classes, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    if len(labels) < max(MIN_ROWS, MIN_ROWS_PER_VALUE * len(counts)) or len(labels) - counts.max() < MIN_MINORITY_ROWS:
        return False
    return bool((keys[firsts][classes] == keys).all() and len(np.unique(keys[firsts])) == len(firsts))


def _is_scaled(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a column or the label is a linear function of the other, or of the other's logarithm."""
    is_present = np.isfinite(numbers)
    if is_present.sum() < max(MIN_ROWS, len(labels) / 2):
        return False
    x = numbers[is_present]
    y = labels[is_present]
    if _is_linear(x, y):
        return True
    with np.errstate(all="ignore"):
        return any(_is_linear(x, log(y)) or _is_linear(log(x), y) for log in (np.log, np.log1p))


def _is_linear(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` is a linear function of `x`.

    That must also hold without the outermost tenth of the rows, since one huge outlier would correlate any two columns.
    """
    with np.errstate(all="ignore"):
        if not _unexplained_share(x, y) <= MAX_UNEXPLAINED_SHARE:
            return False
        distances = np.abs(y - np.median(y))
        middle = distances <= np.quantile(distances, 0.9)
        if len(np.unique(y[middle])) < 3:
            return False
        return _unexplained_share(x[middle], y[middle]) <= 100 * MAX_UNEXPLAINED_SHARE


def _unexplained_share(x: np.ndarray, y: np.ndarray) -> float:
    """Return the share of the variance of `y` that a line through `x` leaves. It is NaN if either is constant."""
    return float(1 - np.corrcoef(x, y)[0, 1] ** 2)
