"""Arrow batches of any size to converted rows of one size."""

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
    """One batch's rows, unpadded, and the widths that they need. Those of `even` lists hold for all batches."""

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
    """All but the last have `size` rows."""
    converter = Converter(plan, keeps_all=False, partition=partition)
    vectors = [
        (group.column, i)
        for group in plan.groups
        for i, level in enumerate(group.leaves[0].levels)
        if level.holes and level.size is None and None not in group.leaves[0].route
    ]
    waiting: deque[list[Ragged]] = deque()
    sent = used = 0  # rows yielded, and rows of the first waiting piece among them

    def take(rows: int) -> UnpaddedBatch:
        nonlocal sent, used
        parts = []
        missing = rows
        while missing:
            stop = min(used + missing, waiting[0][0].rows)
            parts.append([column.slice(used, stop) for column in waiting[0]])
            missing = missing - (stop - used)
            used = stop
            if used == waiting[0][0].rows:
                waiting.popleft()
                used = 0
        data = [concatenate(column) for column in zip(*parts, strict=True)]
        even = {(c, i): Extent(n, at.row) for c, levels in converter.even.items() for i, (n, at) in levels.items()}
        cut = UnpaddedBatch(sent, data, plan.layout.measure(data, sent), even)
        sent += rows
        return cut

    for piece in converter.convert(batches):
        waiting.append([as_ragged(part) for part in piece])
        # Leading null vectors wait for the first real one, which tells their size.
        if all(level in converter.even[column] for column, level in vectors):
            while converter.rows - sent >= size:
                yield take(size)
    while left := converter.rows - sent:
        yield take(min(left, size))
