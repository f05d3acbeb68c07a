"""Allocate result arrays: align them, check that they fit in memory, and grow them without copying."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64  # JAX uses a host array without copying it only at this alignment.
GIB = 1 << 30
HUGE_PAGE = 2 << 20

# Padding to a width that comes from the data, and not from the user, is refused if it exceeds both limits.
WASTE_BYTES = GIB
WASTE_FACTOR = 32


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array like `np.empty`, aligned to `ALIGNMENT` bytes."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def aligned(array: np.ndarray) -> np.ndarray:
    """Return `array` if PyTorch and JAX can use it without a copy, and otherwise an aligned, writable copy."""
    if array.flags.carray and (array.ctypes.data % ALIGNMENT == 0 or array.dtype.hasobject):
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def is_wasteful(size: int, data: int) -> bool:
    """Return whether a padded array of `size` bytes is too large for the `data` bytes that it holds."""
    return size > WASTE_BYTES and size > WASTE_FACTOR * data


def fits_in_memory(size: int) -> bool:
    """Return whether `size` more bytes are available. Sizes under 256 MiB are assumed to fit."""
    return size < GIB // 4 or size < available()


def available() -> float:
    """Return the free bytes of the host or of the container, whichever is less, or infinity if unknown."""
    limits = [math.inf]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    with contextlib.suppress(OSError, IndexError):
        limits.append(_field("/proc/meminfo", "MemAvailable:") * 1024)
    with contextlib.suppress(OSError, ValueError, IndexError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limits.append(limit - _field("/sys/fs/cgroup/memory.stat", "anon"))
    return min(limits)


def _field(path: str, name: str) -> int:
    return int(re.findall(rf"^{name} +(\d+)", Path(path).read_text(), re.MULTILINE)[0])


class GrowingArray:
    """An array whose final length is unknown. On Linux it grows by remapping pages, so it is never copied."""

    def __init__(self, dtype: DTypeLike, inner: tuple[int, ...] = ()) -> None:
        self._dtype = np.dtype(dtype)
        self._inner = inner
        self._map = _anonymous(mmap.PAGESIZE)
        self._used = self._released = self.length = 0

    def extend(self, items: int) -> np.ndarray:
        """Append `items` uninitialized items, and return a view of them.

        Fill the view before the next call, which may move the memory.
        """
        start = self._used
        self._used += items * math.prod(self._inner) * self._dtype.itemsize
        self.length += items
        if self._used > len(self._map):
            self._resize(_in_huge_pages(self._used + self._used // 2))
        return np.ndarray((items, *self._inner), self._dtype, self._map, start)

    def finish(self) -> np.ndarray:
        if sys.platform == "linux":
            self._resize(max(self._used, 1))
        return np.ndarray((self.length, *self._inner), self._dtype, self._map)

    def release(self, items: int) -> None:
        """Return the pages of the first `items` items to the system. They must not be read again."""
        stop = items * math.prod(self._inner) * self._dtype.itemsize // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and stop > self._released:
            self._map.madvise(mmap.MADV_DONTNEED, self._released, stop - self._released)
            self._released = stop

    def _resize(self, size: int) -> None:
        if sys.platform == "linux":
            self._map.resize(size)
            if size >= 8 * HUGE_PAGE:
                _use_huge_pages(self._map)
        else:
            larger = _anonymous(size)
            larger.write(self._map)
            self._map = larger


def transient_buffer(size: int) -> memoryview:
    """Allocate bytes that return to the system as soon as they are dropped, where an allocator would cache them."""
    if size < HUGE_PAGE // 2:
        return empty((size,), np.uint8).data
    pages = _anonymous(_in_huge_pages(size))
    _use_huge_pages(pages)
    return memoryview(pages)[:size]


def _in_huge_pages(size: int) -> int:
    """Round `size` up to whole huge pages, because Linux aligns only such a mapping to huge pages."""
    return size + -size % HUGE_PAGE


def _use_huge_pages(pages: mmap.mmap) -> None:
    """Ask Linux for huge pages, which avoid most page faults and cost at most 2 MiB more."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)


def _anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
