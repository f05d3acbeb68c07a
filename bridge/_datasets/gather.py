"""Rows from many memory-mapped files, in one NumPy call per column.

Indexing each file in turn costs files x columns calls a batch, which for a shuffled batch is more than the
copying. So rows are read by address. That is sound because `map_file` has checked each file's sizes and
offsets, and the caller holds the mappings and gives only rows that exist.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from .._arrow.ragged import Ragged, offsets_of, ranges
from .._convert.layout import Layout


def addresses_of(data: Sequence[Ragged]) -> list[int]:
    """Where a mapped file's arrays start: each column's offsets, then its values."""
    return [array.ctypes.data for column in data for array in (*column.offsets, column.values)]


def gather(layout: Layout, addresses: np.ndarray, files: np.ndarray, rows: np.ndarray) -> list[Ragged]:
    """Row `rows[i]` of file `files[i]`. `addresses[:, file]` is that file's `addresses_of`."""
    bases, data = iter(addresses), []
    for column in layout.columns:
        file, item, offsets, dtype = files, rows, [], np.dtype(column.dtype)
        size, lengths = dtype.itemsize * math.prod(column.inner), None
        for _ in column.widths:
            if lengths is not None:
                file, item = np.repeat(file, lengths), ranges(item, lengths)
            item, stop = _read(next(bases)[file] + item * 8, 16).view(np.int64).reshape(-1, 2).T
            lengths = stop - item
            offsets.append(offsets_of(lengths))
        starts = next(bases)[file] + item * size
        if lengths is None:
            count, values = len(rows), _read(starts, size)
        elif len(lengths) and lengths.min() == lengths.max():
            count, values = offsets[-1][-1], _read(starts, size * int(lengths[0]))
        else:
            count, values = offsets[-1][-1], _read(ranges(starts, lengths, size or 1), size)
        data.append(Ragged(values.view(dtype).reshape(count, *column.inner), tuple(offsets)))
    return data


def _read(addresses: np.ndarray, size: int) -> np.ndarray:
    """The `size` bytes at each address, joined."""
    if not size or not len(addresses):
        return np.empty(0, np.uint8)
    low, high = int(addresses.min()), int(addresses.max())
    # A view with an item at every byte of the span. Only the indexed items are touched.
    interface = {"version": 3, "data": (low, True), "shape": (high - low + 1,), "strides": (1,), "typestr": f"|V{size}"}
    if size in (1, 2, 4, 8) and not np.bitwise_or.reduce(addresses) & size - 1:
        interface |= {"shape": ((high - low) // size + 1,), "strides": None, "typestr": f"<u{size}"}
        return _view(interface).take(addresses - low >> size.bit_length() - 1).view(np.uint8)
    return _view(interface)[addresses - low].view(np.uint8)


def _view(interface: dict[str, object]) -> np.ndarray:
    return np.asarray(SimpleNamespace(__array_interface__=interface))
