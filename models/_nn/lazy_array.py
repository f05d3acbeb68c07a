"""Arrays that are produced a block of rows at a time, so that no process has to hold them whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .types import Array

BLOCK_BYTES = 16 << 20
MIN_BLOCK_ROWS = 4096  # large, so that the number of devices, a power of two, divides it


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose rows come from `read(start, stop)`. Reading is fastest for the slices of `blocks_of`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, stop) if start < stop else np.empty((0, *self.shape[1:]), self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def block_rows(array: Array | LazyArray) -> int:
    """Return the number of rows in a block: a power of two that depends only on the size of a row."""
    row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
    rows = max(BLOCK_BYTES // row_bytes, MIN_BLOCK_ROWS)
    return 2 ** (rows.bit_length() - 1)


def is_one_block(array: Array | LazyArray) -> bool:
    return not array.shape or array.shape[0] <= block_rows(array)


def blocks_of(array: Array | LazyArray) -> Iterator[slice]:
    size = block_rows(array)
    return (slice(start, min(start + size, len(array))) for start in range(0, len(array), size))


def materialize(array: LazyArray) -> np.ndarray:
    """Read all of a lazy array into memory."""
    rows = np.empty(array.shape, array.dtype)
    for block in blocks_of(array):
        rows[block] = array[block]
    return rows


def repeated(row: np.ndarray, rows: int) -> LazyArray:
    """Make a lazy array of `rows` copies of `row`, which has the shape `(1, ...)`."""
    return LazyArray((rows, *row.shape[1:]), row.dtype, lambda start, stop: row.repeat(stop - start, axis=0))
