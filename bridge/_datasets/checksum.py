"""A digest of a dataset's content that doesn't depend on how it is cut into files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .._arrow.ragged import Ragged

POLYNOMIAL = 0xEDB88320  # CRC-32's, lowest power in the highest bit

Checksums = list[tuple[int, int]]  # (CRC-32, bytes) of each stream


def crc32_function() -> Callable[..., int]:
    """zlib-ng's gives the same values as zlib's, several times as fast. An executor may lack it."""
    try:
        from zlib_ng.zlib_ng import crc32
    except ImportError:
        from zlib import crc32
    return crc32


def stream_checksums(data: Sequence[Ragged]) -> Checksums:
    """The streams are each column's lengths, level by level, and its values."""
    streams = [x for column in data for x in (*map(np.diff, column.offsets), column.values)]
    crc32 = crc32_function()
    return [(crc32(as_bytes(x).data), x.nbytes) for x in streams]


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def combine_checksums(parts: Iterable[Checksums], start: Checksums) -> Checksums:
    """The sums that the parts' streams would have had end to end. A CRC allows that; SHA-256 doesn't."""
    shift = functools.cache(_shift)  # not as a decorator: a cached function can't be shipped to executors
    for part in parts:
        start = [(_times(shift(size), a) ^ b, total + size) for (a, total), (b, size) in zip(start, part, strict=True)]
    return start


def _times(a: int, b: int) -> int:
    """The product of two polynomials over GF(2), modulo the CRC's."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b if a >> bit & 1 else 0
        b = b >> 1 ^ (POLYNOMIAL if b & 1 else 0)
    return product


def _shift(size: int) -> int:
    """x to the power of `size` bytes' bits."""
    result = 1 << 31
    square = 1 << 23
    while size:
        result = _times(result, square) if size & 1 else result
        square = _times(square, square)
        size = size >> 1
    return result
