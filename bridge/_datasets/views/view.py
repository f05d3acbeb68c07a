"""The interface behind a `Dataset`: numbered rows that are stored, or that are made from other rows when read."""

from __future__ import annotations

import abc
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._base.errors import suggestion
from ..._base.prefetch import prefetch
from ..._base.storage import json_sha256
from ..._convert.layout import Arrays, Output

SCAN_BYTES = 16 << 20  # A pass over all rows reads about this much at a time.
MAX_SCAN_ROWS = 1 << 16


class Request(NamedTuple):
    """Rows to read, and the place in an epoch at which they are read.

    `slots` has each row's position in a global batch of `batch_size` rows, in ascending order. If `keys` is given, the
    other keys may be left out.
    """

    rows: np.ndarray
    slots: np.ndarray
    batch_size: int = 1
    seed: int | None = None
    epoch: int = 0
    keys: Collection[str] | None = None

    @staticmethod
    def of(rows: np.ndarray, keys: Collection[str] | None = None) -> Request:
        """Ask for rows outside of any epoch, as indexing does."""
        return Request(rows, np.zeros(len(rows), np.int64), keys=keys)


class View(abc.ABC):
    """Rows that can be read by number. Several threads may read at once.

    Attributes:
        size: The number of rows.
        shown: The name in messages.
        parents: The views that this one reads from.
    """

    size: int
    shown: str
    parents: Sequence[View] = ()

    @abc.abstractmethod
    def read(self, request: Request) -> Arrays:
        """Read rows that all exist, into new arrays."""

    @property
    @abc.abstractmethod
    def digest(self) -> str:
        """A hash that tells this view's rows from those of others."""

    @property
    def ragged_outputs(self) -> Sequence[Output]:
        """The outputs whose first axis isn't the rows."""
        return ()

    @property
    def lanes(self) -> int | None:
        """The smallest number of parts in which a `map` sees a global batch, or None if there is no `map`."""
        return min(filter(None, (parent.lanes for parent in self.parents)), default=None)

    @property
    def root(self) -> View:
        """The view that this one only picks its rows from, or else this view."""
        return self

    def rows_in_root(self, rows: np.ndarray, seed: int | None, epoch: int) -> np.ndarray:
        return rows

    def derive(self, make: Callable[[View], View]) -> View:
        """Return `make(self)`, for a `make` that looks at the rows. A mixture passes it on to its datasets."""
        return make(self)

    def fixed(self) -> View:
        """Return a view with the rows that indexing shows of this one, in every epoch. Only a mixture's differ."""
        return self

    def no_rows(self) -> Arrays:
        return self.read(Request.of(np.zeros(0, np.int64)))

    def walk(self) -> Iterator[View]:
        """Yield this view, and all that it is made from."""
        yield self
        for parent in self.parents:
            yield from parent.walk()

    def checked_keys(self, keys: str | Sequence[str]) -> list[str]:
        """Return one or several keys as a list. Raises `KeyError` for one that the rows lack."""
        listed = [keys] if isinstance(keys, str) else list(keys)
        if not listed:
            raise ValueError("the list of keys is empty. Name at least one.")
        known = self.no_rows()
        for key in listed:
            if key not in known:
                raise KeyError(f"{self.shown} has no key {key!r}. {suggestion(str(key), known)}")
        return listed

    def row_bytes(self, keys: Collection[str] | None = None) -> int:
        """Return the bytes of one row in a batch. A ragged key counts as one item."""
        arrays = [array for key, array in self.no_rows().items() if keys is None or key in keys]
        return sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)

    def scan(self, keys: Collection[str] | None) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Yield all rows in order, a chunk at a time: their numbers, and their arrays for `keys`."""
        step = min(max(SCAN_BYTES // max(self.row_bytes(keys), 1), 1), MAX_SCAN_ROWS)

        def chunk(start: int) -> tuple[np.ndarray, Arrays]:
            rows = np.arange(start, min(start + step, self.size))
            arrays = self.read(Request.of(rows, keys))
            return rows, {key: array for key, array in arrays.items() if keys is None or key in keys}

        return prefetch(map(chunk, range(0, self.size, step)), depth=1)


class Reindexed(View):
    """A view that has the rows of its `root`, in another number or order."""

    def read(self, request: Request) -> Arrays:
        rows = self.rows_in_root(request.rows, request.seed, request.epoch)
        return self.root.read(request._replace(rows=rows))

    @property
    def ragged_outputs(self) -> Sequence[Output]:
        return self.root.ragged_outputs


def digest_of(*parts: object) -> str:
    """Hash arrays of numbers, and values that JSON can hold."""
    return json_sha256([_array_digest(part) if isinstance(part, np.ndarray) else part for part in parts])


def _array_digest(array: np.ndarray) -> object:
    if array.dtype.hasobject:
        return list(map(str, array.flat))
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
