"""Write and read one file of a dataset, which holds unpadded columns as a single Arrow record batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from .._arrow.ragged import Ragged
from .._base.cache import DataFile
from .._base.crc import crc32_function
from .._base.errors import DatasetError
from .._base.storage import Folder
from .._convert.layout import Column, Layout
from .checksum import as_bytes


def write_file(folder: Folder, name: str, layout: Layout, data: Sequence[Ragged]) -> DataFile:
    arrays = [_to_arrow(column, ragged) for column, ragged in zip(layout.columns, data, strict=True)]
    batch = pa.record_batch(arrays, names=[column.name for column in layout.columns])
    with folder.create(name) as file:
        sink = _ChecksumWriter(file)
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
    return DataFile(name, batch.num_rows, sink.size, sink.crc)


def map_file(path: str, shown: str, entry: DataFile, layout: Layout) -> list[Ragged]:
    """Memory-map a local file, check all of it, and return views of its columns, which keep the mapping alive.

    Raises `DatasetError`, naming the file as `shown`, if the file is damaged.
    """
    with pa.memory_map(path) as file:
        buffer = file.read_buffer()
    problem = None
    if buffer.size != entry.bytes:
        problem = f"it has {buffer.size:,} bytes, and should have {entry.bytes:,}"
    elif crc32_function()(buffer) != entry.crc32:
        problem = "its checksum doesn't match"
    else:
        try:
            batch = pa.ipc.open_file(buffer).get_batch(0)
            batch.validate(full=True)  # Rows are read by raw address, so the offsets must be verified.
            if batch.num_rows != entry.rows:
                raise ValueError(f"it has {batch.num_rows} rows, and should have {entry.rows}")
            return [_from_arrow(column, array) for column, array in zip(layout.columns, batch.columns, strict=True)]
        except (ValueError, OSError) as error:
            problem = str(error)
    raise DatasetError(f"{shown} is damaged: {problem}. Restore it, or materialize the dataset again.")


class _ChecksumWriter:
    """A file wrapper that tracks the size and the CRC-32 of what is written through it."""

    closed = False

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._crc32 = crc32_function()
        self.size = 0
        self.crc = 0

    def write(self, data: pa.Buffer) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc = self._crc32(data, self.crc)


def _to_arrow(column: Column, ragged: Ragged) -> pa.Array:
    values = ragged.values
    offsets = list(ragged.offsets)
    data = pa.py_buffer(as_bytes(values))
    if column.text:
        last = offsets.pop()
        array = pa.Array.from_buffers(pa.large_string(), len(last) - 1, [None, pa.py_buffer(last), data])
    else:
        # Arrow packs booleans into bits and has no NaT, so booleans and times are stored as integers.
        stored = {"b": np.uint8, "m": np.int64, "M": np.int64}.get(values.dtype.kind, values.dtype)
        array = pa.Array.from_buffers(pa.from_numpy_dtype(stored), values.size, [None, data])
    if column.inner:
        array = pa.Array.from_buffers(
            pa.list_(array.type, math.prod(column.inner)), len(values), [None], children=[array]
        )
    for level in reversed(offsets):
        array = pa.LargeListArray.from_arrays(level, array)
    return array


def _from_arrow(column: Column, array: pa.Array) -> Ragged:
    """View a stored column's buffers as NumPy arrays. Raises `ValueError` if they don't match the manifest."""
    if array.type != _to_arrow(column, column.no_rows()).type:
        raise ValueError(f"column {column.name!r} has the type {array.type}")
    buffers = array.buffers()
    count = len(array)
    offsets = []
    for level, width in enumerate(column.widths):
        offsets.append(np.frombuffer(buffers[2 * level + 1], np.int64, count + 1) if count else np.zeros(1, np.int64))
        if offsets[-1][0] or np.diff(offsets[-1]).max(initial=0) > (width or 0):
            raise ValueError(f"column {column.name!r} has lists that the manifest doesn't describe")
        count = int(offsets[-1][-1])
    values = np.frombuffer(buffers[-1] or b"", column.dtype, count * math.prod(column.inner))
    return Ragged(values.reshape(count, *column.inner), tuple(offsets))
