"""Store the ranks of the rows that label means have counted, so that a warm start can tell them from new rows."""

from __future__ import annotations

import hashlib

import numpy as np

from tensorspan.bridge._base.storage import Folder

from .records import DataRecord

COUNTED_ROWS = "counted-rows.bin"  # sorted little-endian int64, in prepared data and in a run
NO_ROWS = np.zeros(0, np.int64)


def write_counted_rows(folder: Folder, ranks: np.ndarray) -> str:
    """Write the file, and return its checksum."""
    data = ranks.astype("<i8").tobytes()
    folder.publish(COUNTED_ROWS, data)
    return hashlib.sha256(data).hexdigest()


def read_counted_rows(folder: Folder, record: DataRecord) -> np.ndarray:
    if record.counted_rows_sha256 is None:
        return NO_ROWS
    return np.frombuffer(folder.read_checked(COUNTED_ROWS, record.counted_rows_sha256), "<i8")
