"""Collect all batches into arrays in memory, without holding any column twice."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Sequence

import numpy as np
import pyarrow as pa

from .._arrow.ragged import Part, Ragged
from .._base.errors import ConversionError
from .._base.memory import GIB, GrowingArray, aligned, empty, fits_in_memory
from .._base.progress import row_counter
from .convert import Converter
from .layout import Arrays, Column, Extents, Layout, Output, merge_extents
from .plan import Plan

PAD_STEP_BYTES = 4 << 20


class _GrowingColumn:
    """A `Ragged` that is built by appending pieces to it."""

    def __init__(self, column: Column) -> None:
        self.values = GrowingArray(column.dtype, column.inner)
        self._offsets = [GrowingArray(np.int64) for _ in column.widths]
        self._ends = [0] * len(column.widths)
        for level in self._offsets:
            level.extend(1)[0] = 0

    def append(self, piece: Part) -> None:
        piece.write_values(self.values.extend(piece.shape[0]))
        for level, offsets in enumerate(piece.offsets):
            np.add(offsets[1:], self._ends[level], out=self._offsets[level].extend(len(offsets) - 1))
            self._ends[level] += int(offsets[-1])

    def finish(self) -> Ragged:
        return Ragged(self.values.finish(), tuple(level.finish() for level in self._offsets))


def collect(batches: Generator[pa.RecordBatch, None, None], plan: Plan, progress: bool | None = False) -> Arrays:
    """Convert all batches and return whole arrays. Raises `ConversionError`, also if memory is about to run out."""
    converter = Converter(plan, keeps_all=True)
    columns = [_GrowingColumn(column) for column in plan.layout.columns]
    extents: Extents = {}
    size = 0
    with contextlib.closing(batches), row_counter(progress) as count:
        for piece in converter.convert(batches):
            size += sum(part.nbytes for part in piece)
            if size > GIB and not fits_in_memory(GIB // 2):
                raise ConversionError(
                    f"memory is running out at row {converter.rows}, with {size / GIB:,.1f} GiB of arrays.\n"
                    "Use bridge.stream or bridge.materialize, or a narrower dtype."
                )
            merge_extents(extents, plan.layout.measure(piece, converter.rows - piece[0].rows))
            for column, part in zip(columns, piece, strict=True):
                column.append(part)
            count(piece[0].rows)
    layout = plan.layout.settled(extents)
    data = [column.finish() for column in columns]
    layout.check_size(data)
    return {key: aligned(_build(layout, output, data, columns)) for key, output in layout.keyed_outputs().items()}


def _build(layout: Layout, output: Output, data: Sequence[Ragged], columns: Sequence[_GrowingColumn]) -> np.ndarray:
    """Build one output. Pad or join a few rows at a time and free their source, so that no column is held twice."""
    first = output.columns[0]
    rows = data[0].rows
    in_place = len(output.columns) == 1 and data[first].is_full(layout.columns[first].axes)
    if output.kind not in ("padded", "joined") or in_place or not rows:
        return layout.build(output, data)

    def part(start: int, stop: int) -> np.ndarray:
        return layout.build(output, {index: data[index].slice(start, stop) for index in output.columns})

    head = part(0, 1)
    out = empty((rows, *head.shape[1:]), head.dtype)
    step = max(1, PAD_STEP_BYTES // max(1, math.prod(head.shape) * head.itemsize))
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        out[start:stop] = part(start, stop)
        for index in output.columns:
            columns[index].values.release(_items_before(data[index], stop))
    return out


def _items_before(ragged: Ragged, row: int) -> int:
    for level in ragged.offsets:
        row = int(level[row])
    return row
