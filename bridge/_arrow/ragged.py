"""Ragged arrays: nested lists as flat values and offsets. Rows have this form between conversion and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from .._base.memory import empty

BLOCK_BYTES = 1 << 20
MIN_BLOCK_ROWS = 1024


class Ragged(NamedTuple):
    """Flat `values` `(m, ...)`, and int64 offsets that start at 0 for each level of nesting, outermost first."""

    values: np.ndarray
    offsets: tuple[np.ndarray, ...] = ()

    @property
    def rows(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(level.nbytes for level in self.offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the flat values."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def write_values(self, out: np.ndarray) -> None:
        out[...] = self.values

    def slice(self, start: int, stop: int) -> Ragged:
        offsets = []
        for level in self.offsets:
            part = level[start : stop + 1]
            start = part[0]
            stop = part[-1]
            offsets.append(part - start)
        return Ragged(self.values[start:stop], tuple(offsets))

    def take(self, rows: np.ndarray) -> Ragged:
        offsets = []
        for level in self.offsets:
            lengths = level[rows + 1] - level[rows]
            offsets.append(offsets_of(lengths))
            rows = concatenated_ranges(level[rows], lengths)
        return Ragged(self.values.take(rows, axis=0), tuple(offsets))

    def lengths(self, level: int) -> Ragged:
        """Return the lengths of the lists at `level`, nested in the levels above it."""
        return Ragged(np.diff(self.offsets[level]), self.offsets[:level])

    def is_full(self, widths: Sequence[int]) -> bool:
        """Return whether every list already has its level's width, so that no padding is needed."""
        return len(self.values) == self.rows * math.prod(widths)

    def padded(self, widths: Sequence[int], pad: object) -> np.ndarray:
        """Pad the lists to a dense array `(rows, *widths, ...)`, which is a view if no list is short.

        No list may be longer than its level's width.
        """
        shape = (self.rows, *widths, *self.values.shape[1:])
        if self.is_full(widths):
            return self.values.reshape(shape)
        lengths = self.lengths(len(widths) - 1).padded(widths[:-1], 0)
        out = empty(shape, self.values.dtype)
        out[...] = pad
        index_dtype = np.min_scalar_type(widths[-1])
        out[np.arange(widths[-1], dtype=index_dtype) < lengths.astype(index_dtype)[..., None]] = self.values
        return out


@dataclass(frozen=True)
class Stacked:
    """`k` columns `(m,)` that stand for an array `(m, k)`, and are interleaved only when written to their target."""

    columns: tuple[np.ndarray, ...]
    offsets: ClassVar[tuple[np.ndarray, ...]] = ()

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    @property
    def nbytes(self) -> int:
        return self.columns[0].nbytes * len(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.columns[0].dtype

    def write_values(self, out: np.ndarray) -> None:
        # Strided reads from a block that fits the CPU cache are twice as fast as strided writes.
        # Setting the bit for 16 avoids a stride that would map the block's rows to the same cache set.
        step = max(MIN_BLOCK_ROWS, BLOCK_BYTES // (out.itemsize * len(self.columns))) | 16
        block = np.empty((len(self.columns), min(step, self.rows)), out.dtype)
        for start in range(0, self.rows, step):
            used = block[:, : self.rows - start]
            for line, column in zip(used, self.columns, strict=True):
                line[...] = column[start : start + step]
            out[start : start + step] = used.T


Part = Ragged | Stacked  # One column of a run of rows, as the converter yields it.


def concatenate(pieces: Sequence[Part], reused: np.ndarray | None = None) -> Ragged:
    """Concatenate the rows of `pieces` into new memory, or into the start of `reused` if their values fit there."""
    first = pieces[0]
    count = sum(piece.shape[0] for piece in pieces)
    if reused is not None and len(reused) >= count and reused.shape[1:] == first.shape[1:]:
        values = reused[:count]
    else:
        values = empty((count, *first.shape[1:]), first.dtype)
    start = 0
    for piece in pieces:
        piece.write_values(values[start : start + piece.shape[0]])
        start += piece.shape[0]
    levels = zip(*(piece.offsets for piece in pieces), strict=True)
    return Ragged(values, tuple(offsets_of(np.concatenate([np.diff(o) for o in level])) for level in levels))


def as_ragged(part: Part) -> Ragged:
    return part if isinstance(part, Ragged) else concatenate([part])


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the int64 offsets `(n + 1,)`, starting at 0, of `n` lists with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenated_ranges(starts: np.ndarray | int, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """Concatenate, for each `i`, the `lengths[i]` integers that start at `starts[i]` and are `step` apart."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1] * step, lengths) + np.arange(0, offsets[-1] * step, step)


def row_of(index: int, offsets: Sequence[np.ndarray]) -> int:
    """Return the row that contains item `index` of the level below the innermost `offsets`."""
    for level in reversed(offsets):
        index = int(np.searchsorted(level, index, "right")) - 1
    return index
