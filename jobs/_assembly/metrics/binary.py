"""The metrics of a binary label. A row has its `label`, its logit as `score`, and its probability as `prediction`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..inputs import Arrays
from .metric import Metric, ratio_or_nan, weights_of

if TYPE_CHECKING:
    from tensorspan.models.internal import ScoreCounts


class LogLoss(Metric):
    best = "lowest"

    def state(self, rows: Arrays) -> np.ndarray:
        from tensorspan.models.internal import total_log_loss

        weights = weights_of(rows)
        return np.array([total_log_loss(rows["label"], rows["score"], weights), weights.sum()])

    def result(self, state: np.ndarray) -> float:
        loss, weight = state
        return ratio_or_nan(loss, weight)


class PredictedOverObserved(Metric):
    """The predicted number of positives, divided by the true one."""

    def state(self, rows: Arrays) -> np.ndarray:
        weights = weights_of(rows)
        return np.array([(rows["prediction"] * weights).sum(), (rows["label"] * weights).sum()])

    def result(self, state: np.ndarray) -> float:
        predicted, observed = state
        return ratio_or_nan(predicted, observed)


class Auc(Metric):
    """The share of (positive, negative) pairs in which the positive row scores higher. A tie counts half."""

    best = "highest"
    partitioning = "by_score"

    def state(self, rows: Arrays) -> np.ndarray:
        _, positives_above = rows.get("weight_above", (0, 0))
        pairs, positives, negatives = (array.sum() for array in _score_counts(rows).ordered_pairs())
        return np.array([pairs + positives_above * negatives, positives, negatives])

    def result(self, state: np.ndarray) -> float:
        pairs, positives, negatives = state
        return ratio_or_nan(pairs, positives * negatives)


class PrAuc(Metric):
    """The mean, over the positive rows, of the precision among the rows that score at least as high."""

    partitioning = "by_score"

    def state(self, rows: Arrays) -> np.ndarray:
        negatives_above, positives_above = rows.get("weight_above", (0, 0))
        return np.array(_score_counts(rows).total_precision(negatives_above, positives_above))

    def result(self, state: np.ndarray) -> float:
        precision, positives = state
        return ratio_or_nan(precision, positives)


class GroupAuc(Metric):
    """The mean AUC of the groups that have both classes. The state is that mean, and the weight of those groups."""

    best = "highest"
    partitioning = "by_group"

    def state(self, rows: Arrays) -> tuple[float, float]:
        return _score_counts(rows, rows["group"]).mean_auc()

    def merge(self, first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
        states = [(mean, weight) for mean, weight in (first, second) if weight != 0]
        total_weight = sum(weight for _, weight in states)
        return ratio_or_nan(sum(mean * weight for mean, weight in states), total_weight), total_weight

    def result(self, state: tuple[float, float]) -> float:
        return state[0]


def _score_counts(rows: Arrays, groups: np.ndarray | None = None) -> ScoreCounts:
    from tensorspan.models.internal import ScoreCounts

    return ScoreCounts(rows["label"], rows["score"], weights_of(rows), groups)
