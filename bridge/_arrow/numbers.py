"""Read an Arrow array of any numeric type as doubles."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from .lists import is_bytes
from .values import read_values, validity


def as_doubles(array: pa.Array) -> np.ndarray:
    """Convert numbers or booleans to float64, with NaN for a null."""
    return as_doubles_or_text(array).to_numpy(zero_copy_only=False)


def as_doubles_or_text(array: pa.Array) -> pa.Array:
    """Convert numbers or booleans to Arrow's doubles. Text is parsed later, where an error can name its row."""
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), pa.float64())
    if is_bytes(array.type):
        return array.cast(pa.large_string())
    valid = validity(array)
    return pa.array(read_values(array, valid, np.dtype(np.float64), True, ""), mask=None if valid is None else ~valid)
