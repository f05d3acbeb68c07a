"""Find where numbers lie among ascending boundaries, for one feature or for several stacked ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

MAX_STACKED_BOUNDARIES = 128  # Stacked boundaries are all compared, which is faster than a search only for few.


def stacked_boundaries(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays as `(len(rows), longest)`. The padding is NaN, which no number reaches."""
    stacked = np.full((len(rows), max(map(len, rows))), np.nan)
    for padded, row in zip(stacked, rows, strict=True):
        padded[: len(row)] = row
    return stacked


def boundaries_reached(boundaries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Count the boundaries at or below each number. Stacked boundaries have a row for each column of `numbers`."""
    if boundaries.ndim == 1:
        return boundaries.searchsorted(numbers, "right")
    return (numbers[..., None] >= boundaries).sum(axis=-1)
