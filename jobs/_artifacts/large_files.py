"""Check and read a file that may be larger than memory."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import IO

import numpy as np

from tensorspan.bridge._base.cache import Cache, DataFile
from tensorspan.bridge._base.storage import Folder

MAPPED_FROM_BYTES = 64 << 20
CHUNK_BYTES = 8 << 20


def check_file(folder: Folder, name: str, sha256: str) -> None:
    def check() -> None:
        with folder.fs.open_input_stream(folder.path(name), compression=None) as file:
            _check(file, folder, name, sha256)

    folder.attempt("read", name, check)


def checked_bytes(folder: Folder, name: str, sha256: str, cache: Cache) -> np.ndarray:
    """Verify a file's SHA-256, and return its bytes as a uint8 array.

    A large file is memory-mapped, so that only the parts in use are loaded. A large remote file is first copied into
    the cache.
    """
    size = folder.info(name).size or 0
    if size < MAPPED_FROM_BYTES:
        return np.frombuffer(folder.read_checked(name, sha256), np.uint8)

    def mapped(path: str) -> np.ndarray:
        with open(path, "rb") as file:
            _check(file, folder, name, sha256)
            return np.asarray(np.memmap(file, mode="r"))

    if folder.local:
        return folder.attempt("read", name, lambda: mapped(folder.path(name)))
    large_enough_cache = dataclasses.replace(cache, size=max(cache.size, size))
    file = DataFile(name, rows=0, bytes=size, crc32=int(sha256, 16))  # The cache takes the hash only as a key.
    return large_enough_cache.use(folder, file, mapped)


def _check(file: IO[bytes], folder: Folder, name: str, sha256: str) -> None:
    digest = hashlib.sha256()
    while chunk := file.read(CHUNK_BYTES):
        digest.update(chunk)
    if digest.hexdigest() != sha256:
        raise folder.damaged(name, "its checksum doesn't match")
