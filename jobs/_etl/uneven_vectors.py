"""Find the columns of float arrays whose rows differ in length, and so can't be used as vectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorspan.bridge._arrow.vector_rows import vector_sizes

from .pieces import Piece, SpilledTable
from .sets import PieceRows

SizedRow = tuple[str, str, int, int]  # a column's name, a piece's file, a row of that piece, and its vector's size


def first_sizes(names: Iterable[str], rows: PieceRows) -> Iterator[SizedRow]:
    """For each column of vectors in a piece, yield the first vector and the first one of another size."""
    for name in names:
        sizes = vector_sizes(rows.columns[name].values)
        present = np.flatnonzero(sizes)
        different = present[sizes[present] != sizes[present[:1]]]
        for row in (*present[:1], *different[:1]):
            yield name, rows.piece.file, int(row), int(sizes[row])


def describe_uneven(table: SpilledTable, sized_rows: Iterable[SizedRow]) -> dict[str, str]:
    """Describe each uneven column by its first vector's size and the first different size, with their rows."""
    piece_index = {piece.file: index for index, piece in enumerate(table.pieces)}
    in_order = sorted((piece_index[file], row, name, size) for name, file, row, size in sized_rows)
    firsts: dict[str, tuple[int, str]] = {}
    uneven: dict[str, str] = {}
    for index, row, name, size in in_order:
        description = _describe(table.pieces[index], row, size)
        first_size, first_description = firsts.setdefault(name, (size, description))
        if size != first_size:
            uneven.setdefault(name, f"{first_description}, and {description}")
    return uneven


def _describe(piece: Piece, row: int, size: int) -> str:
    return f"{size:,} at {piece.start._replace(row=piece.start.row + row)}"
