"""The CRC-32 of stored files."""

from __future__ import annotations

from collections.abc import Callable


def crc32_function() -> Callable[..., int]:
    """Return zlib-ng's `crc32`, which gives zlib's values several times as fast, or zlib's if an executor lacks it."""
    try:
        from zlib_ng.zlib_ng import crc32
    except ImportError:
        from zlib import crc32
    return crc32
