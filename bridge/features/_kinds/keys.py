"""Arithmetic on the 64-bit hash keys that stand for values."""

from __future__ import annotations

import numpy as np

from .base import MISSING_KEY
from .categorical import FIRST_ID, MISSING


def bucket_ids(keys: np.ndarray, buckets: int) -> np.ndarray:
    return (keys % np.uint64(buckets)).astype(np.int32) + np.int32(FIRST_ID)


def with_missing(ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return `ids` with the id `MISSING` wherever the key is that of a missing value."""
    return np.where(keys == MISSING_KEY, np.int32(MISSING), ids)
