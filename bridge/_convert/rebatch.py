"""Convert Arrow batches of any size, and regroup their rows into batches of one size."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from .._arrow.ragged import Ragged, as_ragged, concatenate
from .._base.memory import aligned
from .convert import Converter
from .layout import Arrays, Extent, Extents, Layout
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
            arrays = layout.pad_rows(arrays, self.rows, pad_to)
        return {name: aligned(array) for name, array in arrays.items()}


def unpadded_batches(
    batches: Iterable[pa.RecordBatch], plan: Plan, size: int, partition: int | None = None
) -> Iterator[UnpaddedBatch]:
    """Convert `batches`, and yield their rows `size` at a time. The last batch may be shorter."""
    converter = Converter(plan, keeps_all=False, partition=partition)
    unsized_vectors = [
        (group.column, i)
        for group in plan.groups
        for i, level in enumerate(group.leaves[0].levels)
        if level.allows_null and level.size is None and None not in group.leaves[0].descent
    ]
    waiting: deque[list[Ragged]] = deque()
    sent = used = 0  # The rows yielded so far, and how many of them came from the first waiting piece.

    def take(rows: int) -> UnpaddedBatch:
        nonlocal sent, used
        parts = []
        remaining = rows
        while remaining:
            stop = min(used + remaining, waiting[0][0].rows)
            parts.append([column.slice(used, stop) for column in waiting[0]])
            remaining = remaining - (stop - used)
            used = stop
            if used == waiting[0][0].rows:
                waiting.popleft()
                used = 0
        data = [concatenate(column) for column in zip(*parts, strict=True)]
        even = {(c, i): Extent(n, at.row) for c, levels in converter.even.items() for i, (n, at) in levels.items()}
        batch = UnpaddedBatch(sent, data, plan.layout.measure(data, sent), even)
        sent += rows
        return batch

    for piece in converter.convert(batches):
        waiting.append([as_ragged(part) for part in piece])
        # Leading null vectors are held back until the first non-null one gives their size.
        if all(level in converter.even[column] for column, level in unsized_vectors):
            while converter.rows - sent >= size:
                yield take(size)
    while remaining_rows := converter.rows - sent:
        yield take(min(remaining_rows, size))
