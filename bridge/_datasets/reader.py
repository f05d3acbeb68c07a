"""Read a dataset's rows by index, and memory-map its files as they are needed."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from .._arrow.ragged import Ragged, concatenate, offsets_of
from .._base.cache import Cache
from .concatenation import Member
from .datafile import map_file
from .gather import addresses_of, gather
from .manifest import Manifest

MAX_MAPPED_FILES = 16_384  # Linux allows a process about 65,000 mappings.


class Reader:
    def __init__(self, members: Sequence[Member], manifest: Manifest, cache: Cache) -> None:
        self._member_of_file = [member for member in members for _ in member.manifest.files]
        self._manifest = manifest
        self._cache = cache
        self.starts = offsets_of(np.array([file.rows for file in manifest.files], np.int64))
        self._bytes = np.array([file.bytes for file in manifest.files], np.int64)
        # A mapped file keeps its disk space even when evicted, so a process maps no more than the cache holds.
        self._budget = np.inf if all(member.folder.local for member in members) else cache.size
        self._all_fit = len(self._bytes) <= MAX_MAPPED_FILES and self._bytes.sum() <= self._budget
        self._reset()

    def _reset(self) -> None:
        arrays = sum(len(column.widths) + 1 for column in self._manifest.layout.columns)
        self._addresses = np.zeros((arrays, len(self._bytes)), np.int64)
        self._mapped: dict[int, list[Ragged]] = {}  # By file index, least recently used first.
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def read(self, rows: np.ndarray) -> list[Ragged]:
        """Read `rows`, which are int64 indices that must all exist."""
        if self._pid != os.getpid():  # After a fork, the lock may be held by a thread that no longer exists.
            self._reset()
        if len(rows) > 1 and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
            return self._read_run(int(rows[0]), int(rows[-1]) + 1)
        files = np.searchsorted(self.starts, rows, "right") - 1
        rows_in_file = rows - self.starts[files]
        layout = self._manifest.layout
        if self._all_fit and len(rows):  # No file is ever unmapped, so gathering needs no lock.
            if len(self._mapped) < len(self._bytes):
                with self._lock:
                    self._map(np.flatnonzero(np.bincount(files)).tolist())
            return gather(layout, self._addresses, files, rows_in_file)
        parts = []
        positions = []
        with self._lock:
            for group in self._groups(np.unique(files)):
                self._map(group)
                positions.append(np.flatnonzero((files >= group[0]) & (files <= group[-1])))
                parts.append(gather(layout, self._addresses, files[positions[-1]], rows_in_file[positions[-1]]))
        if len(parts) <= 1:
            return parts[0] if parts else layout.no_rows()
        order = np.argsort(np.concatenate(positions))
        return [concatenate(column).take(order) for column in zip(*parts, strict=True)]

    def _read_run(self, start: int, stop: int) -> list[Ragged]:
        """Read consecutive rows as one slice of each file, which avoids computing an address for each item."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], "right") - 1
        parts = []
        with self._lock:
            for group in self._groups(np.arange(first, last + 1)):
                self._map(group)
                slices = [self._slice(number, start, stop) for number in group]
                parts.append([concatenate(column) for column in zip(*slices, strict=True)])
        return parts[0] if len(parts) == 1 else [concatenate(column) for column in zip(*parts, strict=True)]

    def _slice(self, number: int, start: int, stop: int) -> list[Ragged]:
        first_row, end_row = self.starts[number : number + 2]
        return [
            column.slice(max(start - first_row, 0), min(stop, end_row) - first_row) for column in self._mapped[number]
        ]

    def load(self, number: int, fresh: bool = False) -> list[Ragged]:
        """Map and check one file. With `fresh`, a remote file is downloaded again instead of taken from the cache."""
        folder, manifest, column_positions = self._member_of_file[number]
        entry = self._manifest.files[number]

        def open_copy(path: str) -> list[Ragged]:
            columns = map_file(path, folder.show(entry.path), entry, manifest.layout)
            return [columns[position] for position in column_positions]

        if folder.local:
            return folder.attempt("read", entry.path, lambda: open_copy(folder.path(entry.path)))
        return self._cache.use(folder, entry, open_copy, fresh)

    def _groups(self, files: np.ndarray) -> Iterator[list[int]]:
        """Split the files into runs that can be mapped at the same time."""
        while len(files):
            count = max(
                1, int(np.searchsorted(np.cumsum(self._bytes[files[:MAX_MAPPED_FILES]]), self._budget, "right"))
            )
            yield files[:count].tolist()
            files = files[count:]

    def _map(self, files: list[int]) -> None:
        """Map the files, and unmap the least recently used others as needed. The caller holds the lock."""
        missing = [number for number in files if number not in self._mapped]
        if not self._all_fit:
            for number in files:
                if number in self._mapped:  # Mark it as the most recently used.
                    self._mapped[number] = self._mapped.pop(number)
        for number in missing:
            while not self._has_room_for(number):
                del self._mapped[next(iter(self._mapped))]
            data = self.load(number)
            self._addresses[:, number] = addresses_of(data)
            self._mapped[number] = data

    def _has_room_for(self, number: int) -> bool:
        if self._all_fit or not self._mapped:
            return True
        return len(self._mapped) < MAX_MAPPED_FILES and self._bytes[[*self._mapped, number]].sum() <= self._budget
