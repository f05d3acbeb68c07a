"""Convert Arrow batches of any size, and regroup their rows into batches of one size."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from .._arrow.ragged import Ragged, as_ragged, concatenate
from .._base.memory import aligned
from .convert import Converter
from .layout import Arrays, Extent, Extents, Layout, pad_rows
from .plan import Plan


class UnpaddedBatch(NamedTuple):
    """One batch's unpadded rows, and the widths that they need. The widths in `even` hold for all batches."""

    first_row: int
    data: list[Ragged]
    extents: Extents
    even: Extents

    @property
    def rows(self) -> int:
        return self.data[0].rows

    def arrays(self, layout: Layout, pad_to: int | None) -> Arrays:
        arrays = layout.settled(self.extents | self.even).assemble(self.data)
        if pad_to is not None:
            arrays = pad_rows(arrays, self.rows, pad_to, layout.ragged_outputs)
        return {name: aligned(array) for name, array in arrays.items()}


def unpadded_batches(
    batches: Iterable[pa.RecordBatch], plan: Plan, size: int, partition: int | None = None
) -> Iterator[UnpaddedBatch]:
    """Convert `batches`, and yield their rows `size` at a time. The last batch may be shorter."""
    converter = Converter(plan, keeps_all=False, partition=partition)
    unsized_vectors = [
        (group.column, i)
        for group in plan.groups
        for leaf in group.leaves[:1]
        for i, level in enumerate(leaf.levels)
        if level.allows_null and level.size is None and None not in leaf.descent
    ]
    buffer = _RowBuffer()

    def next_batch(rows: int) -> UnpaddedBatch:
        first_row = converter.rows - buffer.rows
        data = buffer.pop(rows)
        even = {
            (column, level): Extent(length, location.row)
            for column, levels in converter.even.items()
            for level, (length, location) in levels.items()
        }
        return UnpaddedBatch(first_row, data, plan.layout.measure(data, first_row), even)

    for piece in converter.convert(batches):
        buffer.append([as_ragged(part) for part in piece])
        # Leading null vectors are held back until the first non-null one gives their size.
        if all(level in converter.even[column] for column, level in unsized_vectors):
            while buffer.rows >= size:
                yield next_batch(size)
    while buffer.rows:
        yield next_batch(min(buffer.rows, size))


class _RowBuffer:
    """A queue of rows, which are added in pieces of any size."""

    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[list[Ragged]] = deque()
        self._start = 0  # the first row of the first piece that is still queued

    def append(self, piece: list[Ragged]) -> None:
        self._pieces.append(piece)
        self.rows += piece[0].rows

    def pop(self, rows: int) -> list[Ragged]:
        """Remove the first `rows` rows, and return a copy of their columns."""
        self.rows -= rows
        parts = []
        while rows:
            piece = self._pieces[0]
            stop = min(self._start + rows, piece[0].rows)
            parts.append([column.slice(self._start, stop) for column in piece])
            rows -= stop - self._start
            self._start = stop
            if stop == piece[0].rows:
                self._pieces.popleft()
                self._start = 0
        return [concatenate(column) for column in zip(*parts, strict=True)]
