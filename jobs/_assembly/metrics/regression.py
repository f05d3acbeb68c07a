"""The metrics of a numeric label. A row has its `label` and its `prediction`."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..inputs import Arrays
from .metric import MeanMetric, Metric, ratio_or_nan, weights_of


class Rmse(MeanMetric):
    best = "lowest"

    def per_row(self, rows: Arrays) -> np.ndarray:
        return (rows["prediction"] - rows["label"]) ** 2

    def result(self, state: np.ndarray) -> float:
        return math.sqrt(super().result(state))


class Mae(MeanMetric):
    best = "lowest"

    def per_row(self, rows: Arrays) -> np.ndarray:
        return np.abs(rows["prediction"] - rows["label"])


class Squares(NamedTuple):
    """The state of R². `errors` and `deviations` are weighted sums of squares, and the rest describe the labels."""

    weight: float = 0.0
    mean: float = 0.0
    errors: float = 0.0
    deviations: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf


class R2(Metric):
    """The share of the labels' variance that the predictions explain. It is 0 if the labels are constant."""

    def state(self, rows: Arrays) -> Squares:
        labels = rows["label"]
        weights = weights_of(rows)
        if not weights.any():
            return Squares()
        mean = np.average(labels, weights=weights)
        counted = labels[weights > 0]
        return Squares(
            weight=weights.sum(),
            mean=mean,
            errors=((rows["prediction"] - labels) ** 2 * weights).sum(),
            deviations=((labels - mean) ** 2 * weights).sum(),
            lowest=counted.min(),
            highest=counted.max(),
        )

    def merge(self, first: Squares, second: Squares) -> Squares:
        """Merge the deviations by Chan's formula, since plain sums of squares lose labels that are far from 0."""
        if not second.weight:
            return first
        weight = first.weight + second.weight
        shift = second.mean - first.mean
        second_share = second.weight / weight
        return Squares(
            weight=weight,
            mean=first.mean + shift * second_share,
            errors=first.errors + second.errors,
            deviations=first.deviations + second.deviations + shift**2 * first.weight * second_share,
            lowest=min(first.lowest, second.lowest),
            highest=max(first.highest, second.highest),
        )

    def result(self, state: Squares) -> float:
        if state.lowest == state.highest:
            return 0.0
        return 1 - ratio_or_nan(state.errors, state.deviations)
