"""Compute exact statistics of each column in the training rows. Copies of a row count once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorspan.bridge._arrow.numbers import as_doubles
from tensorspan.bridge._exchange.packed import (
    PackedRows,
    concat_packed,
    group_pairs,
    pair_keys,
    range_partition,
    records,
)
from tensorspan.bridge._exchange.pipeline import Report, StepOutput

from .._io.finite import is_number
from .leaks import copied_labels, sample_for_leaks
from .sample import merge_samples
from .sets import DataSplits, PieceRows, SplitTable
from .split import TRAIN
from .uneven_vectors import describe_uneven, first_sizes

# One distinct value of a piece, with its counts. `slot` is twice the column's index, plus 1 if the value is missing.
# `number` is NaN unless the value is a number.
VALUE = np.dtype([("key", "u8"), ("number", "f8"), ("slot", "i4"), ("rows", "u4"), ("positives", "u4")])

SUMS = ("rows", "filled", "distinct", "fractions", "bits", "repeated", "repeated_positives", "impurity")
MINIMA = ("low_positive", "low_negative")
MAXIMA = ("high_positive", "high_negative")
TOTALS = np.dtype([(name, "f8") for name in (*SUMS, *MINIMA, *MAXIMA)])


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


def profile(sets: DataSplits, names: Sequence[str], training_rows: int) -> dict[str, Profile]:
    """Return the profile of each column in `names`, from one pass over the rows."""
    if not names:
        return {}
    table = sets.tables[0]
    pipeline = sets.first.pipeline(functools.partial(_profile_piece, table, names, training_rows, sets.engine.buckets))
    reports = pipeline.shuffled(VALUE, functools.partial(_total_values, len(names))).collect_reports()
    totals = _merge_totals(len(names), reports["totals"])
    uneven = describe_uneven(table.table, reports["size"])
    copied = {}
    if table.targets.labels:
        copied = copied_labels(merge_samples(reports["sample"]), table.targets.labels, names)
    return {
        name: _profile(column)._replace(
            table_rows=table.counted_rows, uneven=uneven.get(name), copied_label=copied.get(name)
        )
        for name, column in zip(names, totals.view(np.recarray), strict=True)
    }


def _profile_piece(
    table: SplitTable, names: Sequence[str], training_rows: int, buckets: int, rows: PieceRows
) -> Iterator[StepOutput]:
    yield _count_values(table, names, buckets, rows)
    if table.targets.labels:
        yield Report("sample", sample_for_leaks(table.targets.labels, names, training_rows, rows))
    for sized_row in first_sizes(table.table.vectors.intersection(names), rows):
        yield Report("size", sized_row)


def _count_values(table: SplitTable, names: Sequence[str], buckets: int, rows: PieceRows) -> PackedRows:
    """Count each column's distinct values in a piece's training rows, and assign each value to a shuffle bucket."""
    is_counted = rows.sets == TRAIN
    if table.splitter.copies > 1:
        is_counted &= rows.hashes.copies == 1
    is_positive = rows.targets["label"] if table.targets.is_binary else False
    # A row is in group 0 if it isn't counted, 2 if it is a counted positive, and otherwise 1.
    groups = is_counted.astype(np.intp) + (is_counted & is_positive)
    parts = []
    for index, name in enumerate(names):
        column = rows.columns[name]
        assert column.keys is not None
        distinct = len(column.values)
        codes = np.arange(distinct) if column.codes is None else column.codes
        _, others, positives = np.bincount(groups * distinct + codes, minlength=3 * distinct).reshape(3, distinct)
        counts = others + positives
        keys = column.keys.fill_null(0).to_numpy().view(np.uint64)
        slots = 2 * index + column.keys.is_null().to_numpy(zero_copy_only=False)
        numbers = as_doubles(column.values) if is_number(column.values.type) else np.nan
        values = records(VALUE, distinct, key=keys, number=numbers, slot=slots, rows=counts, positives=positives)
        parts.append(PackedRows(values, range_partition(pair_keys(keys, slots), buckets)).take(np.flatnonzero(counts)))
    return concat_packed(parts)


def _no_totals(columns: int) -> np.ndarray:
    extremes = dict.fromkeys(MINIMA, np.inf) | dict.fromkeys(MAXIMA, -np.inf)
    return records(TOTALS, columns, **extremes)


def _total_values(columns: int, parts: Iterable[PackedRows]) -> Iterator[Report]:
    totals = _no_totals(columns)
    for part in parts:
        _add_values(totals, part.rows)
    yield Report("totals", totals)


def _merge_totals(columns: int, by_task: Iterable[np.ndarray]) -> np.ndarray:
    totals = _no_totals(columns)
    for task_totals in by_task:
        for fields, merge in ((SUMS, np.add), (MINIMA, np.minimum), (MAXIMA, np.maximum)):
            for field in fields:
                totals[field] = merge(totals[field], task_totals[field])
    return totals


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
        decides_label=_is_pure(column) or _separates_classes(column),
    )


def _is_pure(column: np.record) -> bool:
    """Return whether the column's value all but determines a binary label.

    In a column that doesn't, rows that share a value differ in their labels about as often as any two rows do.
    """
    expected = column.repeated_positives * (1 - column.repeated_positives / max(column.repeated, 1))
    return bool(2 * column.repeated > column.rows and expected > 10 and column.impurity < 0.05 * expected)


def _separates_classes(column: np.record) -> bool:
    """Return whether a threshold on the column separates the positive rows from the negative ones."""
    has_both = np.isfinite([column.low_positive, column.low_negative]).all()
    apart = column.high_positive < column.low_negative or column.low_positive > column.high_negative
    return bool(column.rows >= 30 and 2 * column.filled > column.rows and has_both and apart)
