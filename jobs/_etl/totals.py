"""Find a spreadsheet's row of totals: the one row whose numeric label is the sum of all others."""

from __future__ import annotations

import functools
import math

import numpy as np

from .._io.finite import NumberStats
from .labels import LabelColumn, TargetColumns
from .pieces import Engine, Piece, SpilledTable

MAX_ROWS_FOR_CHANCE = 10  # Among this few numbers, one may be the sum of the others by chance.
ROUNDING = 1e-4  # A total may have been computed before the numbers were rounded.


def find_totals(
    engine: Engine, table: SpilledTable, targets: TargetColumns, summaries: list[NumberStats]
) -> dict[str, float]:
    """Return, by label, the value that marks a row of totals, if any does. `summaries` has an entry for each label."""
    totals = {}
    for label, numbers in zip(targets.labels, summaries, strict=True):
        largest = max(numbers.lowest, numbers.highest, key=abs)
        if numbers.nonzero > MAX_ROWS_FOR_CHANCE and math.isclose(2 * largest, numbers.total, rel_tol=ROUNDING):
            # Numbers of both signs may add up to one of them by chance, but then other numbers are about as large.
            count_large = functools.partial(_count_large, table, targets, label, abs(largest) / 2)
            if sum(engine.map(table.pieces, count_large)) == 1:
                totals[label.name] = largest
    return totals


def _count_large(table: SpilledTable, targets: TargetColumns, label: LabelColumn, bound: float, piece: Piece) -> int:
    """Count a piece's rows that have some weight, and a label whose magnitude exceeds `bound`."""
    columns = table.read(piece)
    is_large = np.abs(label.codes(columns[label.name])) > bound
    return int(np.count_nonzero(is_large & (targets.weights(columns, piece.rows) > 0)))
