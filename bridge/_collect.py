"""A whole source as arrays in memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrow.ragged import Part, Ragged
from ._base.errors import ConversionError
from ._base.memory import GIB, GrowingArray, aligned, empty, fits
from ._base.progress import row_counter
from ._convert.convert import Converter
from ._convert.layout import Arrays, Column, Extents, Layout, Output, widen
from ._convert.leaf import NARROW, Defaults
from ._convert.plan import make_plan
from ._convert.spec import Spec
from ._sources.source import open_source

PAD_STEP_BYTES = 4 << 20


def to_numpy(
    source: Any, spec: Spec = None, *, fill: Any = None, pad: Any = None, progress: bool | None = None
) -> Arrays:
    """Convert a Spark DataFrame or an Arrow stream to a dict of arrays `(n, ...)`, in the source's order.

    `spec` is None (all columns), a list of names, or a dict of output name to `Tensor`. `fill` replaces
    nulls and `pad` fills up short lists, in every column whose type they fit. The arrays are writable and
    aligned, so `torch.from_numpy` and `jax.device_put` don't copy them. Raises `ConversionError`.
    """
    return _collect(source, spec, Defaults(fill, pad), progress)


def to_jax(
    source: Any,
    spec: Spec = None,
    *,
    fill: Any = None,
    pad: Any = None,
    device: Any = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """As `to_numpy`, as JAX arrays on `device`, which is a device or a sharding.

    Without x64, float64 is rounded to float32, and int64 becomes int32 if every value fits. Text, times and
    values that don't fit raise `ConversionError`.
    """
    try:
        import jax
    except ImportError:
        raise ImportError("to_jax needs JAX. Run: pip install 'tensorspan[train]'") from None

    narrow = jax.dtypes.canonicalize_dtype(np.int64) != np.int64
    arrays = _collect(source, spec, Defaults(fill, pad, numbers_only=True, narrow=narrow), progress)
    for name, array in arrays.items():
        if narrow and array.dtype == np.int64:  # only lengths and offsets are left this wide
            if array.max(initial=0) >= 2**31:
                raise ConversionError(f"{name!r} reaches {array.max():,}.\n{NARROW}")
            arrays[name] = aligned(array.astype(np.int32))
    return {name: jax.device_put(array, device, may_alias=True) for name, array in arrays.items()}


class _GrowingColumn:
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


def _collect(source: Any, spec: Spec, defaults: Defaults, progress: bool | None) -> Arrays:
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, defaults)
    converter = Converter(plan, keeps_all=True)
    columns = [_GrowingColumn(column) for column in plan.layout.columns]
    extents: Extents = {}
    size = 0
    batches: Any = iter(opened.read(plan.paths, whole=True))
    with contextlib.closing(batches), row_counter(progress) as count:
        for piece in converter.convert(batches):
            size += sum(part.nbytes for part in piece)
            if size > GIB and not fits(GIB // 2):
                raise ConversionError(
                    f"memory is running out at row {converter.rows}, with {size / GIB:,.1f} GiB of arrays.\n"
                    "Use bridge.stream or bridge.materialize, or a narrower dtype."
                )
            widen(extents, plan.layout.measure(piece, converter.rows - piece[0].rows))
            for column, part in zip(columns, piece, strict=True):
                column.append(part)
            count(piece[0].rows)
    layout, data = plan.layout.settled(extents), [column.finish() for column in columns]
    layout.check_size(data)
    return {output.name: aligned(_build(layout, output, data, columns)) for output in layout.outputs}


def _build(layout: Layout, output: Output, data: Sequence[Ragged], columns: Sequence[_GrowingColumn]) -> np.ndarray:
    """Pad or join a few rows at a time, and give their unpadded memory back, so that no column is held twice."""
    first, rows = output.columns[0], data[0].rows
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
