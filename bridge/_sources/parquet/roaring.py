"""Decode a deletion vector, which Delta and Iceberg both store as a 64-bit Roaring bitmap in its portable format.

That is a series of 32-bit bitmaps, each with the high 32 bits of its values. A 32-bit bitmap is a series of containers,
each with the next 16 bits. A container holds the low 16 bits as a sorted array, as a bitset or as runs.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._arrow.ragged import concatenated_ranges
from ..._base.errors import Declined

MAGIC = 1681511377
COOKIE_WITHOUT_RUNS = 12346
COOKIE_WITH_RUNS = 12347
MIN_CONTAINERS_WITH_OFFSETS = 4
MAX_ARRAY_VALUES = 4096
BITSET_BYTES = 8192


class _Cursor:
    """Reads little-endian numbers one after another. Reading past the end raises `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def array(self, dtype: str, count: int) -> np.ndarray:
        values = np.frombuffer(self._data, dtype, count, self._position)
        self._position += values.nbytes
        return values

    def number(self, dtype: str) -> int:
        return int(self.array(dtype, 1)[0])


def decode_bitmap(data: bytes) -> np.ndarray:
    """Return the bitmap's values, as sorted int64."""
    cursor = _Cursor(data)
    if cursor.number("<u4") != MAGIC:
        raise Declined("has a deletion vector of an unknown format")
    parts = [np.zeros(0, np.int64)]
    for _ in range(cursor.number("<u8")):
        high = cursor.number("<u4") << 32
        parts += [high + values for values in _containers(cursor)]
    return np.concatenate(parts)


def _containers(cursor: _Cursor) -> Iterator[np.ndarray]:
    """Read one 32-bit bitmap, and yield the values of each of its containers."""
    cookie = cursor.number("<u4")
    if cookie == COOKIE_WITHOUT_RUNS:
        count = cursor.number("<u4")
        is_runs = np.zeros(count, np.uint8)
    elif cookie & 0xFFFF == COOKIE_WITH_RUNS:
        count = (cookie >> 16) + 1
        is_runs = np.unpackbits(cursor.array("u1", (count + 7) // 8), bitorder="little")
    else:
        raise Declined("has a deletion vector of an unknown format")
    headers = cursor.array("<u2", 2 * count).reshape(count, 2).tolist()
    if cookie == COOKIE_WITHOUT_RUNS or count >= MIN_CONTAINERS_WITH_OFFSETS:
        cursor.array("<u4", count)  # The containers' offsets only serve random access.
    for index, (key, values_less_one) in enumerate(headers):
        if is_runs[index]:
            runs = cursor.array("<u2", 2 * cursor.number("<u2")).astype(np.int64)
            low = concatenated_ranges(runs[0::2], runs[1::2] + 1)
        elif values_less_one < MAX_ARRAY_VALUES:
            low = cursor.array("<u2", values_less_one + 1)
        else:
            low = np.flatnonzero(np.unpackbits(cursor.array("u1", BITSET_BYTES), bitorder="little"))
        yield (key << 16) + low.astype(np.int64)
