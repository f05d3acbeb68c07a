"""Find the columns of float arrays whose rows differ in length, and so can't be used as vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorspan.bridge.internal import PackedRows, records, vector_sizes

from .pieces import Engine, Piece, SpilledTable

SIZE = np.dtype([("column", "i8"), ("piece", "i8"), ("row", "i8"), ("size", "i8")])


def uneven_sizes(engine: Engine, table: SpilledTable, names: Sequence[str]) -> dict[str, str]:
    """Describe each uneven column by its first vector's size and the first different size, with their rows."""
    if not names:
        return {}
    flow = engine.flow(list(enumerate(table.pieces)), functools.partial(_first_sizes, table, names), SIZE)
    found = np.sort(np.concatenate([records(SIZE, 0), *(part.rows for part in flow.collect())]))

    def described(entry: np.void) -> str:
        start = table.pieces[entry["piece"]].start
        return f"{entry['size']:,} at {start._replace(row=start.row + int(entry['row']))}"

    uneven = {}
    for index, name in enumerate(names):
        column_sizes = found[found["column"] == index]
        if len(others := column_sizes[column_sizes["size"] != column_sizes["size"][:1]]):
            uneven[name] = f"{described(column_sizes[0])}, and {described(others[0])}"
    return uneven


def _first_sizes(table: SpilledTable, names: Sequence[str], item: tuple[int, Piece]) -> Iterator[PackedRows]:
    """Yield, for each column of a piece, the size of its first vector and the first different size."""
    number, piece = item
    columns = table.read(piece)
    for index, name in enumerate(names):
        sizes = vector_sizes(columns[name].values)
        present = np.flatnonzero(sizes)
        others = present[sizes[present] != sizes[present[:1]]]
        rows = np.concatenate([present[:1], others[:1]])
        if len(rows):
            size_records = records(SIZE, len(rows), column=index, piece=number, row=rows, size=sizes[rows])
            yield PackedRows(size_records, np.zeros(len(rows), np.int32))
