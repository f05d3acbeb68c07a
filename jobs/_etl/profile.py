"""Compute exact statistics of each column in the training rows. Copies of a row count once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorspan.bridge.internal import (
    PackedRows,
    as_doubles,
    concat_packed,
    group_pairs,
    pair_keys,
    range_partition,
    records,
)

from .._io.finite import is_number
from .leaks import copied_labels
from .sets import DataSplits, PieceRows
from .split import TRAIN
from .uneven_vectors import uneven_sizes

# One distinct value of a piece, with its counts. `slot` is twice the column's index, plus 1 if the value is missing.
# `number` is NaN unless the value is a number.
VALUE = np.dtype([("key", "u8"), ("number", "f8"), ("slot", "i4"), ("rows", "u4"), ("positives", "u4")])

SUMS = ("rows", "filled", "distinct", "fractions", "bits", "repeated", "repeated_positives", "impurity")
LEAST = ("low_positive", "low_negative")
GREATEST = ("high_positive", "high_negative")
TOTALS = np.dtype([(name, "f8") for name in (*SUMS, *LEAST, *GREATEST)] + [("column", "i8")])


class Profile(NamedTuple):
    """Statistics of one column, from which its features are inferred.

    `filled` counts the rows that have a value. `low`, `high`, `whole` and `bits` (the mean binary exponent) describe
    the finite numbers, if there are any. `uneven` says where vectors differ in size, if they do, and `copied_label`
    names the label that the column copies.
    """

    rows: int
    filled: int
    distinct: int
    low: float | None
    high: float | None
    whole: bool
    bits: float
    decides_label: bool
    table_rows: int = 0  # the number of rows in all sets
    uneven: str | None = None
    copied_label: str | None = None


def profile(sets: DataSplits, names: Sequence[str], training_rows: int) -> list[Profile]:
    """Return the profile of each column in `names`."""
    if not names:
        return []
    table, targets, splitter, table_rows = sets.tables[0]
    step = functools.partial(_values, names, targets.is_binary, splitter.copies > 1, sets.engine.buckets)
    values = sets.first.flow(step, VALUE)
    totals = _no_totals(len(names))
    for part in values.shuffled(functools.partial(_totals, len(names)), TOTALS).collect():
        columns = part.rows["column"]
        for fields, operation in ((SUMS, np.add), (LEAST, np.minimum), (GREATEST, np.maximum)):
            for field in fields:
                operation.at(totals[field], columns, part.rows[field])
    uneven = uneven_sizes(sets.engine, table, [name for name in names if name in table.vectors])
    copied = copied_labels(sets, names, training_rows)
    by_name = zip(names, totals.view(np.recarray), strict=True)
    return [
        _profile(column)._replace(table_rows=table_rows, uneven=uneven.get(name), copied_label=copied.get(name))
        for name, column in by_name
    ]


def _values(
    names: Sequence[str], is_binary: bool, skips_copies: bool, buckets: int, piece: PieceRows
) -> list[PackedRows]:
    """Count each column's distinct values in a piece's training rows, and assign each value to a shuffle bucket."""
    is_training = piece.sets == TRAIN
    if skips_copies:
        is_training &= piece.hashes.copies == 1
    training_rows = np.flatnonzero(is_training)
    positive_rows = np.flatnonzero(piece.targets["label"] & is_training if is_binary else [])
    parts = []
    for index, name in enumerate(names):
        column = piece.columns[name]
        assert column.keys is not None
        keys = column.keys.fill_null(0).to_numpy().view(np.uint64)
        slots = 2 * index + column.keys.is_null().to_numpy(zero_copy_only=False)
        numbers = as_doubles(column.values) if is_number(column.values.type) else np.nan
        counts = {"rows": column.take(training_rows).counts(), "positives": column.take(positive_rows).counts()}
        rows = records(VALUE, len(keys), key=keys, number=numbers, slot=slots, **counts)
        parts.append(
            PackedRows(rows, range_partition(pair_keys(keys, slots), buckets)).take(np.flatnonzero(counts["rows"]))
        )
    return [concat_packed(parts)]


def _no_totals(columns: int) -> np.ndarray:
    extremes = dict.fromkeys(LEAST, np.inf) | dict.fromkeys(GREATEST, -np.inf)
    return records(TOTALS, columns, column=np.arange(columns), **extremes)


def _totals(columns: int, parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    totals = _no_totals(columns)
    for part in parts:
        _add_values(totals, part.rows)
    yield PackedRows(totals, np.zeros(columns, np.int32))


def _add_values(totals: np.ndarray, values: np.ndarray) -> None:
    """Add `VALUE` records to their columns' totals. `values` must hold all the records of each value in it."""

    def add(field: str, columns: np.ndarray, amounts: np.ndarray | None) -> None:
        totals[field] += np.bincount(columns, amounts, len(totals))

    order, starts = group_pairs(values["key"], values["slot"])
    values = values.take(order)
    rows = np.add.reduceat(values["rows"], starts, dtype=np.int64)
    positives = np.add.reduceat(values["positives"], starts, dtype=np.int64)
    slots = values["slot"][starts]
    columns = (slots >> 1).astype(np.intp)
    is_present = slots & 1 == 0
    add("rows", columns, rows)
    add("filled", columns, rows * is_present)
    add("distinct", columns, is_present)

    indices = np.flatnonzero(rows > 1)
    add("repeated", columns[indices], rows[indices])
    add("repeated_positives", columns[indices], positives[indices])
    add("impurity", columns[indices], positives[indices] / (rows[indices] - 1) * (rows[indices] - positives[indices]))

    numbers = values["number"][starts]
    indices = np.flatnonzero(np.isfinite(numbers))
    add("fractions", columns[indices], numbers[indices] != np.rint(numbers[indices]))
    add("bits", columns[indices], rows[indices] * (np.frexp(1 + np.abs(numbers[indices]))[1] - 1))
    for side, in_class in (
        ("positive", indices[positives[indices] > 0]),
        ("negative", indices[positives[indices] < rows[indices]]),
    ):
        np.minimum.at(totals[f"low_{side}"], columns[in_class], numbers[in_class])
        np.maximum.at(totals[f"high_{side}"], columns[in_class], numbers[in_class])


def _profile(column: np.record) -> Profile:
    low = float(min(column.low_positive, column.low_negative))
    high = float(max(column.high_positive, column.high_negative))
    return Profile(
        rows=int(column.rows),
        filled=int(column.filled),
        distinct=int(column.distinct),
        low=low if low <= high else None,
        high=high if low <= high else None,
        whole=not column.fractions,
        bits=float(column.bits / max(column.filled, 1)),
        decides_label=_is_pure(column) or _sets_classes_apart(column),
    )


def _is_pure(column: np.record) -> bool:
    """Return whether the column's value all but determines a binary label.

    In a column that doesn't, rows that share a value differ in their labels about as often as any two rows do.
    """
    expected = column.repeated_positives * (1 - column.repeated_positives / max(column.repeated, 1))
    return bool(2 * column.repeated > column.rows and expected > 10 and column.impurity < 0.05 * expected)


def _sets_classes_apart(column: np.record) -> bool:
    """Return whether a threshold on the column separates the positive rows from the negative ones."""
    has_both = np.isfinite([column.low_positive, column.low_negative]).all()
    apart = column.high_positive < column.low_negative or column.low_positive > column.high_negative
    return bool(column.rows >= 30 and 2 * column.filled > column.rows and has_both and apart)
