"""Find a spreadsheet's row of totals: the one row whose numeric label is the sum of all others."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from tensorspan.bridge.internal import PackedRows, records

from .._io.finite import NumberStats
from .labels import TargetColumns
from .pieces import Engine, Piece, SpilledTable

BY_CHANCE = 10  # Among this few numbers, one may be the sum of the others by chance.
ROUNDING = 1e-4  # A total may have been computed before the numbers were rounded.
COUNT = np.dtype([("rows", "i8")])


def find_totals(
    engine: Engine, table: SpilledTable, targets: TargetColumns, summaries: list[NumberStats]
) -> dict[str, float]:
    """Return, by label, the value that marks a row of totals, if any does. `summaries` has an entry for each label."""
    totals = {}
    for label, numbers in zip(targets.labels, summaries, strict=True):
        largest = max(numbers.lowest, numbers.highest, key=abs)
        if numbers.nonzero > BY_CHANCE and math.isclose(2 * largest, numbers.total, rel_tol=ROUNDING):
            # Numbers of both signs may add up to one of them by chance, but then other numbers are about as large.
            count = functools.partial(_count_large, table, targets, label.name, abs(largest) / 2)
            if sum(part.rows["rows"].sum() for part in engine.flow(table.pieces, count, COUNT).collect()) == 1:
                totals[label.name] = largest
    return totals


def _count_large(
    table: SpilledTable, targets: TargetColumns, name: str, bound: float, piece: Piece
) -> Iterator[PackedRows]:
    columns = table.read(piece)
    (label,) = (label for label in targets.labels if label.name == name)
    is_large = (np.abs(label.codes(columns[name])) > bound) & (targets.weights(columns, piece.rows) > 0)
    yield PackedRows(records(COUNT, 1, rows=is_large.sum()), np.zeros(1, np.int32))
