"""Find the columns of float arrays whose rows differ in size, and which are therefore no vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorspan.bridge.internal import PackedRows, records, vector_sizes

from .pieces import Engine, Piece, SpilledTable

SIZE = np.dtype([("column", "i8"), ("piece", "i8"), ("row", "i8"), ("size", "i8")])


def uneven_sizes(engine: Engine, table: SpilledTable, names: Sequence[str]) -> dict[str, str]:
    """For each such column, its first size and the first other one, with their rows."""
    if not names:
        return {}
    flow = engine.flow(list(enumerate(table.pieces)), functools.partial(_first_sizes, table, names), SIZE)
    found = np.sort(np.concatenate([records(SIZE, 0), *(part.rows for part in flow.collect())]))

    def described(entry: np.void) -> str:
        start = table.pieces[entry["piece"]].start
        return f"{entry['size']:,} at {start._replace(row=start.row + int(entry['row']))}"

    uneven = {}
    for index, name in enumerate(names):
        own = found[found["column"] == index]
        if len(others := own[own["size"] != own["size"][:1]]):
            uneven[name] = f"{described(own[0])}, and {described(others[0])}"
    return uneven


def _first_sizes(table: SpilledTable, names: Sequence[str], item: tuple[int, Piece]) -> Iterator[PackedRows]:
    number, piece = item
    columns = table.read(piece)
    for index, name in enumerate(names):
        sizes = vector_sizes(columns[name].values)
        present = np.flatnonzero(sizes)
        others = present[sizes[present] != sizes[present[:1]]]
        rows = np.concatenate([present[:1], others[:1]])
        if len(rows):
            found = records(SIZE, len(rows), column=index, piece=number, row=rows, size=sizes[rows])
            yield PackedRows(found, np.zeros(len(rows), np.int32))
