"""Arithmetic on the 64-bit hash keys that stand for values."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ..._arrow.values import validity
from .categorical import FIRST_ID, MISSING

MISSING_KEY = np.uint64(0x9E3779B97F4A7C15)


def keys_of(array: pa.Array) -> np.ndarray:
    """Return the keys as uint64 `(n,)`, with `MISSING_KEY` for a null."""
    if array.null_count:
        array = array.fill_null(int(MISSING_KEY.view(np.int64)))
    return array.to_numpy().view(np.uint64)


def bucket_ids(keys: np.ndarray, buckets: int) -> np.ndarray:
    return (keys % np.uint64(buckets)).astype(np.int32) + np.int32(FIRST_ID)


def with_missing(ids: np.ndarray, array: pa.Array) -> np.ndarray:
    """Return `ids` with the id `MISSING` wherever `array` is null."""
    valid = validity(array)
    return ids if valid is None else np.where(valid, ids, np.int32(MISSING))
