"""Check a local file against the `.crc` file that Hadoop wrote beside it, as Spark's own reader does.

That file has a header, and then a CRC-32 for every 512 bytes. A call for each of those would hold Python's lock for
longer than decoding takes. So a range of bytes gets one CRC, and the stored ones are combined to what it must be.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ..._base.errors import Declined
from .stores import Stores, is_local

HEADER = ">4si"  # a mark, and the bytes that each checksum covers
HEADER_BYTES = struct.calcsize(HEADER)
MARK = b"crc\0"
CRC_BYTES = 4
READ_BYTES = 256 << 10  # stays in the processor's cache between the read and the CRC
MOST_CHUNK_BYTES = 1 << 20

ByteRange = tuple[int, int]  # the start and the end

# Not functools.cache, which executors without tensorspan could not unpickle.
_shift_tables: dict[tuple[int, int], np.ndarray] = {}


def verify_checksums(stores: Stores, uri: str, source: pa.NativeFile, ranges: Iterable[ByteRange]) -> bool:
    """Check those bytes of the file `source`, and say whether it has checksums at all. Raises `Declined`."""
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
    mark, chunk_bytes = struct.unpack(HEADER, checksums.read_at(HEADER_BYTES, 0).ljust(HEADER_BYTES, b"\0"))
    if mark != MARK or not 0 < chunk_bytes <= MOST_CHUNK_BYTES:
        raise Declined("has a .crc file of an unknown form")
    if checksums.size() != HEADER_BYTES + CRC_BYTES * -(-file_bytes // chunk_bytes):
        raise Declined("has a .crc file that was written for a file of another size")
    return int(chunk_bytes)


def _chunk_ranges(ranges: Iterable[ByteRange], chunk_bytes: int) -> list[tuple[int, int]]:
    """The numbers of the chunks that hold those bytes, with neighbours joined."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        first = start // chunk_bytes
        stop = -(-end // chunk_bytes)
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif first < stop:
            joined.append((first, stop))
    return joined


def _verify_chunks(source: pa.NativeFile, start: int, chunk_bytes: int, stored: np.ndarray) -> None:
    """The last chunk is checked alone, since at the end of the file it is shorter."""
    last_start = start + (len(stored) - 1) * chunk_bytes
    crc = 0
    for position in range(start, last_start, READ_BYTES):
        crc = zlib.crc32(source.read_at(min(READ_BYTES, last_start - position), position), crc)
    last_crc = zlib.crc32(source.read_at(chunk_bytes, last_start))
    if crc != _combined(stored[:-1], chunk_bytes) or last_crc != stored[-1]:
        raise Declined("doesn't match the checksums in its .crc file")


def _combined(crcs: np.ndarray, chunk_bytes: int) -> int:
    """The CRC of consecutive chunks, from each one's own. Each round joins pairs, and so doubles the chunks' size."""
    rounds = max(len(crcs) - 1, 0).bit_length()
    crcs = np.concatenate([np.zeros((1 << rounds) - len(crcs), "<u4"), crcs], dtype="<u4")  # 0 is the CRC of no bytes
    for doublings in range(rounds):
        crcs = _shifted(crcs[0::2], _shift_table(chunk_bytes, doublings)) ^ crcs[1::2]
    return int(crcs[0])


def _shifted(crcs: np.ndarray, table: np.ndarray) -> np.ndarray:
    """What each CRC contributes to that of a longer text. This is linear, so its four bytes are looked up apart."""
    octets = np.ascontiguousarray(crcs, "<u4").view(np.uint8)
    return table[0][octets[0::4]] ^ table[1][octets[1::4]] ^ table[2][octets[2::4]] ^ table[3][octets[3::4]]


def _shift_table(chunk_bytes: int, doublings: int) -> np.ndarray:
    """uint32 `(4, 256)`, for `_shifted`, where `chunk_bytes << doublings` bytes follow."""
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
