"""Decide whether equal rows are copies, which must stay in one set, or observations that are equal by chance.

A copy of a training row in the test set inflates the metrics. But if rows are equal by chance, as in a log with few
distinct rows, keeping them together would give the test set only the labels that training never saw.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from .ranks import DuplicateCounts
from .sample import SAMPLE_ROWS, merge_samples, sample_piece
from .sets import DataSplits, PieceRows
from .split import TEST

FEW_COPIES = 0.001  # If copies are less than this share of the rows, keeping them together does no harm.
FEW_DISTINCT = 10  # Distinct rows count as few if their number squared is at most this many times the number of rows.
MIN_DISAGREEMENT = 0.25  # relative to how often any two rows differ in their labels
CHANCE_MARGIN = 1.25

# A row with very many copies would skew the sets' sizes, so its copies are assigned to sets in blocks.
MIN_BLOCK_ROWS = 32
BLOCK_SHARE = 0.005


def duplicate_block_size(sets: DataSplits, columns: Sequence[str], duplicates: DuplicateCounts) -> int:
    """Return how many equal rows go to a set together. That is 1 if chance explains them."""
    copies = duplicates.rows - duplicates.distinct
    is_chance = copies >= FEW_COPIES * duplicates.rows and (
        duplicates.distinct**2 <= FEW_DISTINCT * duplicates.rows
        or _labels_disagree(sets, duplicates)
        or _columns_have_few_values(sets, columns, duplicates)
    )
    return 1 if is_chance else max(MIN_BLOCK_ROWS, int(BLOCK_SHARE * duplicates.rows))


def _labels_disagree(sets: DataSplits, duplicates: DuplicateCounts) -> bool:
    """Return whether rows with equal inputs often differ in their labels, which true copies never do."""
    targets = sets.tables[0].targets
    if not targets.has_few_values:
        return False
    agreement = math.prod(_chance_of_equality(np.array(label.counts)) for label in targets.labels)
    disagreement = (duplicates.distinct - duplicates.distinct_inputs) / duplicates.repeated_inputs
    return disagreement > MIN_DISAGREEMENT * max(1 - agreement, 0)


def _columns_have_few_values(sets: DataSplits, columns: Sequence[str], duplicates: DuplicateCounts) -> bool:
    """Return whether independently drawn columns with these value frequencies would repeat rows about as often."""
    sample = merge_samples(sets.first.map(functools.partial(_sample_evenly, columns, SAMPLE_ROWS / duplicates.rows)))
    values = list(sample["keys"].T)
    if not sets.tables[0].targets.has_few_values:
        values += list(sample["labels"].T)
    equality = math.prod(_chance_of_equality(np.unique(column, return_counts=True)[1]) for column in values)
    # Each row has this many equal rows on average. The Poisson distribution then gives the number of distinct rows.
    equals = duplicates.rows * equality
    expected_distinct = duplicates.rows * -math.expm1(-equals) / equals if equals else duplicates.rows
    return duplicates.rows - duplicates.distinct_inputs <= CHANCE_MARGIN * (duplicates.rows - expected_distinct)


def _sample_evenly(columns: Sequence[str], probability: float, rows: PieceRows) -> np.ndarray:
    """Sample each row that is in one of the three sets with the same probability."""
    return sample_piece(rows, columns, probability * (rows.sets <= TEST))


def _chance_of_equality(counts: np.ndarray) -> float:
    """Return the probability that two different rows have the same value, from the counts of the values."""
    counts = counts.astype(np.float64)
    return math.fsum(counts * (counts - 1)) / max(counts.sum() * (counts.sum() - 1), 1)
