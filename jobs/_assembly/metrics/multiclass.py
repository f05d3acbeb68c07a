"""The metrics of a multiclass label.

A row has its `loss`, and the indices of its true and its likeliest class as `label` and `prediction`. The label of a
class that training never saw is negative.
"""

from __future__ import annotations

import numpy as np

from ..inputs import Arrays
from .metric import MeanMetric, Metric, ratio_or_nan, weights_of


class CrossEntropy(MeanMetric):
    best = "lowest"

    def per_row(self, rows: Arrays) -> np.ndarray:
        return rows["loss"]


class Accuracy(Metric):
    best = "highest"

    def state(self, rows: Arrays) -> np.ndarray:
        hits, _ = _hits_and_occurrences(rows, self.classes)
        return np.array([hits.sum(), weights_of(rows).sum()])

    def result(self, state: np.ndarray) -> float:
        hits, weight = state
        return ratio_or_nan(hits, weight)


class MacroF1(Metric):
    """The mean F1 of the classes that occur as a label or as a prediction. All unknown classes count as one."""

    best = "highest"

    def state(self, rows: Arrays) -> np.ndarray:
        return np.stack(_hits_and_occurrences(rows, self.classes))

    def result(self, state: np.ndarray) -> float:
        hits, occurrences = state
        occurs = occurrences > 0
        f1 = 2 * hits[occurs] / occurrences[occurs]
        return ratio_or_nan(f1.sum(), len(f1))


class Confusion(Metric):
    """A matrix with a row for each true class and a column for each predicted one. Unweighted rows give integers."""

    is_detail = True

    def state(self, rows: Arrays) -> np.ndarray:
        is_known = rows["label"] >= 0
        cells = rows["label"][is_known].astype(np.intp) * self.classes + rows["prediction"][is_known]
        weights = rows["weight"][is_known] if "weight" in rows else None
        return np.bincount(cells, weights, self.classes**2)

    def result(self, state: np.ndarray) -> list[list[float]]:
        return list(state.reshape(self.classes, self.classes).tolist())


class UnknownClassCount(Metric):
    """The number of rows of classes that training never saw. It is reported only if there are any."""

    is_detail = True

    def state(self, rows: Arrays) -> int:
        return int(np.count_nonzero(rows["label"] < 0))

    def result(self, state: int) -> int | None:
        return state or None


def _hits_and_occurrences(rows: Arrays, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Sum, for each class, the weight of its right predictions, and that of its labels plus its predictions.

    Both arrays have one more entry, for the unknown classes.
    """
    weights = weights_of(rows)
    labels = np.where(rows["label"] < 0, classes, rows["label"]).astype(np.intp)
    hits = np.bincount(labels, weights * (labels == rows["prediction"]), classes + 1)
    occurrences = np.bincount(labels, weights, classes + 1) + np.bincount(rows["prediction"], weights, classes + 1)
    return hits, occurrences
