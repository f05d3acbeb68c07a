"""Gather rows from many memory-mapped files, with one NumPy call for each stored array.

Indexing each file in turn takes files x columns calls for a batch, which for a shuffled batch costs more than the
copying. So rows are read by memory address. That is safe because `map_file` has checked each file's sizes and offsets,
and because the caller keeps the files mapped and asks only for rows that exist.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from .._arrow.ragged import Ragged, concatenated_ranges, offsets_of
from .._convert.layout import Column, Layout

OFFSET_BYTES = 8
LONG_RUN_BYTES = 512  # From this average size on, a slice for each run is faster than an address for each item.


def addresses_of(data: Sequence[Ragged]) -> list[int]:
    """Return the start addresses of a mapped file's arrays: each column's offsets, then its values."""
    return [array.ctypes.data for column in data for array in (*column.offsets, column.values)]


def gather(layout: Layout, addresses: np.ndarray, files: np.ndarray, rows: np.ndarray) -> list[Ragged]:
    """Read row `rows[i]` of file `files[i]`, for each `i`. `addresses[:, file]` is that file's `addresses_of`."""
    arrays = iter(addresses)  # Yields, for each stored array in turn, its address in every file.
    return [_gather_column(column, arrays, files, rows) for column in layout.columns]


def _gather_column(column: Column, arrays: Iterator[np.ndarray], files: np.ndarray, rows: np.ndarray) -> Ragged:
    dtype = np.dtype(column.dtype)
    item_bytes = dtype.itemsize * math.prod(column.inner)
    if not column.widths:
        values = _read(next(arrays)[files] + rows * item_bytes, item_bytes)
        return Ragged(values.view(dtype).reshape(len(rows), *column.inner))

    # Each level of offsets leads from lists to runs of items, which are the lists of the next level.
    starts, lengths = _runs(next(arrays)[files], rows)
    offsets = [offsets_of(lengths)]
    for _ in column.widths[1:]:
        files = np.repeat(files, lengths)
        starts, lengths = _runs(next(arrays)[files], concatenated_ranges(starts, lengths))
        offsets.append(offsets_of(lengths))
    values = _read_runs(next(arrays)[files] + starts * item_bytes, lengths, item_bytes)
    return Ragged(values.view(dtype).reshape(offsets[-1][-1], *column.inner), tuple(offsets))


def _runs(offsets_addresses: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each list's start and length, read from its own offset and the next one."""
    pairs = _read(offsets_addresses + lists * OFFSET_BYTES, 2 * OFFSET_BYTES)
    starts, stops = pairs.view(np.int64).reshape(-1, 2).T
    return starts, stops - starts


def _read_runs(addresses: np.ndarray, lengths: np.ndarray, item_bytes: int) -> np.ndarray:
    """Concatenate the `lengths[i]` items at each `addresses[i]`. Runs of equal length are read whole, for speed."""
    if len(lengths) and lengths.min() == lengths.max():
        return _read(addresses, item_bytes * int(lengths[0]))
    sizes = lengths * item_bytes
    if len(sizes) and sizes.mean() >= LONG_RUN_BYTES:
        return _read_long_runs(addresses[sizes > 0], sizes[sizes > 0])
    return _read(concatenated_ranges(addresses, lengths, step=item_bytes or 1), item_bytes)


def _read_long_runs(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    lowest = int(addresses.min())
    starts = addresses - lowest
    stops = starts + sizes
    span = _view(lowest, "|u1", items=int(stops.max()), stride=1)
    return np.concatenate([span[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])


def _read(addresses: np.ndarray, size: int) -> np.ndarray:
    """Concatenate the `size` bytes at each address. It indexes a view of their whole span, but reads no other byte."""
    if not size or not len(addresses):
        return np.empty(0, np.uint8)
    lowest = int(addresses.min())
    distances = addresses - lowest
    span = int(addresses.max()) - lowest
    are_aligned_words = size in (1, 2, 4, 8) and np.bitwise_or.reduce(addresses) % size == 0
    if are_aligned_words:
        words = _view(lowest, f"<u{size}", items=span // size + 1, stride=size)
        log_of_size = size.bit_length() - 1
        return words.take(distances >> log_of_size).view(np.uint8)
    overlapping = _view(lowest, f"|V{size}", items=span + 1, stride=1)  # An item starts at every byte.
    return overlapping[distances].view(np.uint8)


def _view(address: int, dtype: str, items: int, stride: int) -> np.ndarray:
    read_only = True
    interface = {"version": 3, "data": (address, read_only), "shape": (items,), "strides": (stride,), "typestr": dtype}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
