"""Find the positions of a data file's deleted rows.

A split lists its deletes as `(kind, uri, detail)`:

| kind | what it is | detail |
|---|---|---|
| `inline` | a deletion vector in Delta's log | its bytes, in Base64 |
| `vector` | a deletion vector in one of Delta's files, or in one of Iceberg's Puffin files | its byte offset |
| `positions` | one of Iceberg's Parquet files of position deletes | the data file's name in that file |
"""

from __future__ import annotations

import base64
import threading
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..._arrow.ragged import offsets_of
from ..._base.errors import Declined
from .checksums import page_checksum_option, verify_checksums
from .plan import Split
from .roaring import decode_bitmap
from .stores import Stores

WORD_BYTES = 4  # A stored vector has its size before it and its CRC-32 after it, both big-endian.
MAX_CACHED_FILES = 16


class DeleteReader:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._position_files: dict[str, dict[str, np.ndarray]] = {}  # the latest few; one may serve many data files
        self._lock = threading.Lock()

    def deleted_rows(self, split: Split) -> np.ndarray:
        """Return the positions of the deleted rows in the split's whole file, as sorted int64."""
        parts = [np.zeros(0, np.int64)]
        for kind, uri, detail in split.deletes:
            if uri is None:
                parts.append(decode_bitmap(base64.b64decode(detail)))
            elif kind == "vector":
                parts.append(decode_bitmap(self._vector(uri, detail)))
            else:
                parts.append(self._positions_by_data_file(uri).get(detail, parts[0]))
        return np.sort(np.concatenate(parts))

    def _vector(self, uri: str, offset: int) -> bytes:
        with self._stores.open(uri) as source:
            size = int.from_bytes(source.read_at(WORD_BYTES, offset), "big")
            stored = source.read_at(min(size + WORD_BYTES, source.size()), offset + WORD_BYTES)
        if stored[size:] != zlib.crc32(stored[:size]).to_bytes(WORD_BYTES, "big"):
            raise Declined("has a deletion vector that doesn't match its checksum")
        return bytes(stored[:size])

    def _positions_by_data_file(self, uri: str) -> dict[str, np.ndarray]:
        if cached := self._position_files.get(uri):
            return cached
        with self._stores.open(uri) as source:
            verify_checksums(self._stores, uri, source, [(0, source.size())])
            file = pq.ParquetFile(source, read_dictionary=["file_path"], pre_buffer=False, **page_checksum_option())
            table = file.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
        paths: pa.DictionaryArray = table["file_path"].combine_chunks()
        codes = paths.indices.to_numpy()
        positions = table["pos"].to_numpy()[np.argsort(codes, kind="stable")]
        edges = offsets_of(np.bincount(codes, minlength=len(paths.dictionary)))
        by_data_file = dict(zip(paths.dictionary.to_pylist(), np.split(positions, edges[1:-1]), strict=True))
        with self._lock:
            self._position_files[uri] = by_data_file
            if len(self._position_files) > MAX_CACHED_FILES:
                del self._position_files[next(iter(self._position_files))]
        return by_data_file


def deletion_flags(deleted_rows: np.ndarray, first_row: int, rows: int) -> pa.Array:
    """Return an int8 array for `rows` rows from `first_row`, which is 1 where the row is deleted."""
    start, stop = np.searchsorted(deleted_rows, [first_row, first_row + rows])
    flags = np.zeros(rows, np.int8)
    flags[deleted_rows[start:stop] - first_row] = 1
    return pa.array(flags)
