"""Send many numeric columns of one type through Spark's Arrow writer as one array column.

The writer dispatches on the type of every cell of a row, but only once for an array's items.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

MIN_PACKED_COLUMNS = 4

ColumnGroups = tuple[tuple[int, ...], ...]  # for each column that is sent, the positions of the columns in it


def plan_packs(types: Sequence[pa.DataType]) -> ColumnGroups:
    """Group the numeric columns by type. A type with fewer than `MIN_PACKED_COLUMNS` columns is not packed."""
    by_type: dict[pa.DataType, list[int]] = {}
    for index, type in enumerate(types):
        if pa.types.is_integer(type) or pa.types.is_floating(type):
            by_type.setdefault(type, []).append(index)
    packs = [tuple(group) for group in by_type.values() if len(group) >= MIN_PACKED_COLUMNS]
    packed = {index for pack in packs for index in pack}
    return (*packs, *((index,) for index in range(len(types)) if index not in packed))


def pack_sql(packs: ColumnGroups) -> list[str]:
    """Return the SQL expressions that pack a DataFrame whose columns are named `c<position>`."""
    expressions = []
    for pack in packs:
        names = [f"c{index}" for index in pack]
        expressions.append(names[0] if len(pack) == 1 else f"array({', '.join(names)}) AS {names[0]}")
    return expressions


def unpacked(batches: Iterable[pa.RecordBatch], packs: ColumnGroups) -> Iterator[pa.RecordBatch]:
    """Split the packed columns of each batch, and restore the original order of columns."""
    for batch in batches:
        columns: dict[int, pa.Array] = {}
        for pack, column in zip(packs, batch.columns, strict=True):
            members = [column] if len(pack) == 1 else _split(column.flatten(), len(pack))
            columns.update(zip(pack, members, strict=True))
        yield pa.record_batch([columns[index] for index in range(len(columns))], names=[""] * len(columns))


def _split(items: pa.Array, count: int) -> list[pa.Array]:
    def by_column(flat: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(flat.reshape(-1, count).T)

    if not items.null_count:
        return [pa.array(values) for values in by_column(items.to_numpy())]
    nulls = by_column(items.is_null().to_numpy(zero_copy_only=False))
    return [pa.array(v, mask=m) for v, m in zip(by_column(items.fill_null(0).to_numpy()), nulls, strict=True)]
