"""Checksums of a dataset's content that don't depend on how its rows are split into files."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from .._arrow.ragged import Ragged
from .._base.crc import crc32_function

POLYNOMIAL = 0xEDB88320  # The CRC-32 polynomial, with the lowest power in the highest bit.

Checksums = list[tuple[int, int]]  # The CRC-32 and the size in bytes of each stream.


def stream_checksums(data: Sequence[Ragged]) -> Checksums:
    """Checksum each byte stream of the data: for every column, the list lengths of each level and then the values."""
    streams = [x for column in data for x in (*map(np.diff, column.offsets), column.values)]
    crc32 = crc32_function()
    return [(crc32(as_bytes(x).data), x.nbytes) for x in streams]


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def combine_checksums(parts: Iterable[Checksums], start: Checksums) -> Checksums:
    """Compute the checksums of `start` and `parts` as if their streams were concatenated.

    CRCs can be combined in this way, which SHA-256 digests can't.
    """
    shift = functools.cache(_shift)  # Not a decorator, because a cached function can't be sent to executors.
    for part in parts:
        start = [
            (_multiply(shift(part_size), crc) ^ part_crc, size + part_size)
            for (crc, size), (part_crc, part_size) in zip(start, part, strict=True)
        ]
    return start


def _multiply(a: int, b: int) -> int:
    """Multiply two polynomials over GF(2), modulo the CRC polynomial."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (POLYNOMIAL if b & 1 else 0)
    return product


def _shift(size: int) -> int:
    """Return x to the power `8 * size`, the factor that moves a CRC past `size` more bytes."""
    result = 1 << 31
    square = 1 << 23
    while size:
        if size & 1:
            result = _multiply(result, square)
        square = _multiply(square, square)
        size = size >> 1
    return result
