"""Decide whether equal rows are copies, which stay in one set, or separate observations that are equal by chance.

A copy of a training row in the test set flatters the metrics. But where rows are equal by chance, as in a log with few
distinct rows, keeping them together would give the test set just those labels that training never saw.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from .ranks import DuplicateCounts
from .sample import SAMPLE_ROWS, sample_of
from .sets import DataSplits, PieceRows
from .split import TEST

FEW_COPIES = 0.001  # Below this share of the rows, keeping them together can do no harm.
FEW_DISTINCT = 10  # Rows are few if their number squared is at most this many times all rows.
LEAST_DISAGREEMENT = 0.25  # This is a share of how often any two rows differ in their labels.
CHANCE_MARGIN = 1.25

# A row with very many copies is common and no accident, and would tip the sets' sizes. Its copies go in blocks.
LEAST_BLOCK = 32
BLOCK_SHARE = 0.005


def duplicate_block_size(sets: DataSplits, columns: Sequence[str], repeats: DuplicateCounts) -> int:
    """Return how many equal rows go to a set together. That is 1 if chance explains them."""
    copies = repeats.rows - repeats.distinct
    is_chance = copies >= FEW_COPIES * repeats.rows and (
        repeats.distinct**2 <= FEW_DISTINCT * repeats.rows
        or _labels_disagree(sets, repeats)
        or _columns_have_few_values(sets, columns, repeats)
    )
    return 1 if is_chance else max(LEAST_BLOCK, int(BLOCK_SHARE * repeats.rows))


def _labels_disagree(sets: DataSplits, repeats: DuplicateCounts) -> bool:
    """Copies have the same label, whereas separate observations with the same inputs often don't."""
    targets = sets.tables[0].targets
    if not targets.has_few_values:
        return False
    agreement = math.prod(_chance_of_equality(np.array(label.counts)) for label in targets.labels)
    disagreement = (repeats.distinct - repeats.distinct_inputs) / repeats.repeated_inputs
    return disagreement > LEAST_DISAGREEMENT * max(1 - agreement, 0)


def _columns_have_few_values(sets: DataSplits, columns: Sequence[str], repeats: DuplicateCounts) -> bool:
    """Compare the repeats with those of as many rows whose columns are drawn independently of each other."""
    sample = sample_of(sets, columns, functools.partial(_even_chances, SAMPLE_ROWS / repeats.rows))
    values = list(sample["keys"].T)
    if not sets.tables[0].targets.has_few_values:
        values += list(sample["labels"].T)
    equality = math.prod(_chance_of_equality(np.unique(own, return_counts=True)[1]) for own in values)
    # Each row has this many equals on average, and by Poisson's law that leaves so many distinct ones.
    equals = repeats.rows * equality
    expected_distinct = repeats.rows * -math.expm1(-equals) / equals if equals else repeats.rows
    return repeats.rows - repeats.distinct_inputs <= CHANCE_MARGIN * (repeats.rows - expected_distinct)


def _even_chances(chance: float, rows: PieceRows) -> np.ndarray:
    return chance * (rows.sets <= TEST)


def _chance_of_equality(counts: np.ndarray) -> float:
    """Return the probability that two different rows have the same value, from the counts of the values."""
    counts = counts.astype(np.float64)
    return math.fsum(counts * (counts - 1)) / max(counts.sum() * (counts.sum() - 1), 1)
