"""Memory for results: aligned, checked before it is taken, and grown without a copy."""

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

ALIGNMENT = 64  # JAX adopts a host array without a copy only at this alignment
GIB = 1 << 30
HUGE_PAGE = 2 << 20

# Padding that the data chose, not the user, is refused past both of these.
WASTE_BYTES = GIB
WASTE_FACTOR = 32


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def aligned(array: np.ndarray) -> np.ndarray:
    """The array itself if PyTorch and JAX can adopt it, or else a copy that they can."""
    if array.flags.carray and (array.ctypes.data % ALIGNMENT == 0 or array.dtype.hasobject):
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def is_wasteful(size: int, data: int) -> bool:
    return size > WASTE_BYTES and size > WASTE_FACTOR * data


def fits_in_memory(size: int) -> bool:
    """Whether `size` more bytes are to be had, in this machine and this container."""
    return size < GIB // 4 or size < available()


def available() -> float:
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
    """An array of unknown final length. Linux grows it by remapping pages, so it is never held twice."""

    def __init__(self, dtype: DTypeLike, inner: tuple[int, ...] = ()) -> None:
        self._dtype = np.dtype(dtype)
        self._inner = inner
        self._map = _anonymous(mmap.PAGESIZE)
        self._used = self._released = self.length = 0

    def extend(self, items: int) -> np.ndarray:
        """Room for that many more items, to be filled before the next call, which may move it."""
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
        """Give back the pages of the first `items`, which nothing will read again."""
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
    """Bytes that go back to the system as soon as they are dropped. An allocator would keep them for a while."""
    if size < HUGE_PAGE // 2:
        return empty((size,), np.uint8).data
    pages = _anonymous(_in_huge_pages(size))
    _use_huge_pages(pages)
    return memoryview(pages)[:size]


def _in_huge_pages(size: int) -> int:
    """Linux aligns a mapping to huge pages only if it is a whole number of them."""
    return size + -size % HUGE_PAGE


def _use_huge_pages(pages: mmap.mmap) -> None:
    """Far fewer page faults, for at most 2 MiB more."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)


def _anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
