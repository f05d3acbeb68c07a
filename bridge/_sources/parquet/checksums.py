"""Check a local file against the `.crc` file that Hadoop wrote beside it, as Spark's own reader does.

That file has a header, and then a CRC-32 for every 512 bytes. One call for each of those would hold the GIL for longer
than decoding takes. So this computes one CRC for a whole range of bytes, and compares it with the combination of the
stored CRCs.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ..._base.crc import crc32_function
from ..._base.errors import Declined
from .stores import Stores, is_local

HEADER = ">4si"  # the magic bytes, and the number of bytes that each checksum covers
HEADER_BYTES = struct.calcsize(HEADER)
MAGIC = b"crc\0"
CRC_BYTES = 4
READ_BYTES = 256 << 10  # This much stays in the CPU's cache between the read and the CRC.
MAX_CHUNK_BYTES = 1 << 20

ByteRange = tuple[int, int]  # the start and the end

# This is a plain dict because executors without tensorspan could not unpickle a `functools.cache`.
_shift_tables: dict[tuple[int, int], np.ndarray] = {}


def page_checksum_option() -> dict[str, bool]:
    """Return the option with which `ParquetFile` verifies pages. pyarrow 14 has none, and Spark's is off by default."""
    return {} if pa.__version__.startswith("14.") else {"page_checksum_verification": True}


def verify_checksums(stores: Stores, uri: str, source: pa.NativeFile, ranges: Iterable[ByteRange]) -> bool:
    """Verify the byte ranges of `source`, and return whether it has a `.crc` file. A mismatch raises `Declined`."""
    if not is_local(uri):
        return False
    folder, _, name = uri.rpartition("/")
    try:
        checksums = stores.open(f"{folder}/.{name}.crc")
    except FileNotFoundError:
        return False
    with checksums:
        chunk_bytes = _chunk_bytes(checksums, source.size())
        for first, stop in _chunk_ranges(ranges, chunk_bytes):
            stored = checksums.read_at(CRC_BYTES * (stop - first), HEADER_BYTES + CRC_BYTES * first)
            _verify_chunks(source, first * chunk_bytes, chunk_bytes, np.frombuffer(stored, ">u4"))
    return True


def _chunk_bytes(checksums: pa.NativeFile, file_bytes: int) -> int:
    """Validate the header and size of a `.crc` file, and return the number of bytes that each checksum covers."""
    magic, chunk_bytes = struct.unpack(HEADER, checksums.read_at(HEADER_BYTES, 0).ljust(HEADER_BYTES, b"\0"))
    if magic != MAGIC or not 0 < chunk_bytes <= MAX_CHUNK_BYTES:
        raise Declined("has a .crc file of an unknown form")
    if checksums.size() != HEADER_BYTES + CRC_BYTES * -(-file_bytes // chunk_bytes):
        raise Declined("has a .crc file that was written for a file of another size")
    return int(chunk_bytes)


def _chunk_ranges(ranges: Iterable[ByteRange], chunk_bytes: int) -> list[tuple[int, int]]:
    """Return the ranges of chunk numbers that cover the byte ranges, with adjacent ranges merged."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        first = start // chunk_bytes
        stop = -(-end // chunk_bytes)
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif first < stop:
            merged.append((first, stop))
    return merged


def _verify_chunks(source: pa.NativeFile, start: int, chunk_bytes: int, stored: np.ndarray) -> None:
    """Compare the chunks from byte `start` with their stored CRCs. The last is checked alone, as it may be short."""
    last_start = start + (len(stored) - 1) * chunk_bytes
    crc32 = crc32_function()
    crc = 0
    for position in range(start, last_start, READ_BYTES):
        crc = crc32(source.read_at(min(READ_BYTES, last_start - position), position), crc)
    last_crc = crc32(source.read_at(chunk_bytes, last_start))
    if crc != _combined(stored[:-1], chunk_bytes) or last_crc != stored[-1]:
        raise Declined("doesn't match the checksums in its .crc file")


def _combined(crcs: np.ndarray, chunk_bytes: int) -> int:
    """Compute the CRC of consecutive chunks from their own CRCs. Each round joins pairs, doubling the chunks' size."""
    rounds = max(len(crcs) - 1, 0).bit_length()
    # Pad at the front to a power of two. That changes nothing, because 0 is the CRC of no bytes.
    crcs = np.concatenate([np.zeros((1 << rounds) - len(crcs), "<u4"), crcs], dtype="<u4")
    for doublings in range(rounds):
        crcs = _shifted(crcs[0::2], _shift_table(chunk_bytes, doublings)) ^ crcs[1::2]
    return int(crcs[0])


def _shifted(crcs: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return what each CRC contributes to the CRC of a longer text. The map is linear, so each byte is looked up."""
    octets = np.ascontiguousarray(crcs, "<u4").view(np.uint8)
    return table[0][octets[0::4]] ^ table[1][octets[1::4]] ^ table[2][octets[2::4]] ^ table[3][octets[3::4]]


def _shift_table(chunk_bytes: int, doublings: int) -> np.ndarray:
    """Return the uint32 `(4, 256)` table with which `_shifted` moves a CRC past `chunk_bytes << doublings` bytes."""
    key = chunk_bytes, doublings
    if key in _shift_tables:
        return _shift_tables[key]
    if doublings:
        half = _shift_table(chunk_bytes, doublings - 1)
        table = _shifted(half.ravel(), half).reshape(4, 256)
    else:
        after_zeros = functools.partial(zlib.crc32, bytes(chunk_bytes))
        crcs = [[after_zeros(octet << 8 * place) for octet in range(256)] for place in range(4)]
        table = np.array(crcs, np.uint32) ^ np.uint32(after_zeros(0))
    return _shift_tables.setdefault(key, table)
