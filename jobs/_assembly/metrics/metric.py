"""Define a metric as a mergeable accumulator, so that the same code serves training, local rows and Spark's tasks.

`prepare` and a Spark driver run without JAX, so a metric imports `models` only inside `state`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from ..inputs import Arrays

Scores = dict[str, Any]  # values by metric; with several labels, one such dict for each label
Best = Literal["lowest", "highest"]

# How rows may be split into the chunks that `Metric.state` gets:
# - "any": in any way.
# - "by_score": into ranges of `score`. Each chunk also has `weight_above`, the total weight of the negative and of the
#   positive rows that score higher than all of its own. It is absent if there are none.
# - "by_group": so that each group is in one chunk.
# With the last two, a chunk is sure to have only `label`, `score`, `weight` and `group`, and equal rows may come as
# one row with the sum of their weights.
Partitioning = Literal["any", "by_score", "by_group"]


@dataclass(frozen=True)
class Metric:
    """The base class of metrics: `state` summarizes a chunk of rows, `merge` joins two states, and `result` ends.

    The rows are the arrays that the target's `observe` returns. A state's size must not grow with the number of rows.
    """

    best: ClassVar[Best | None] = None  # If this is set, `[train] monitor` can name the metric.
    partitioning: ClassVar[Partitioning] = "any"
    is_top_k: ClassVar[bool] = False  # whether it is computed for each k of `[model] recall_at`
    is_detail: ClassVar[bool] = False  # whether it is left out of each epoch's metrics, and of `evaluate(by=...)`

    classes: int = 0  # the number of classes of a multiclass label
    k: int = 0  # the length of the lists, for a top-k metric

    def state(self, rows: Arrays) -> Any:
        raise NotImplementedError

    def merge(self, first: Any, second: Any) -> Any:
        """Return the state of two chunks together. By default, a state is a sum or an array of sums."""
        return first + second

    def result(self, state: Any) -> Any:
        """Return the metric's value. It is NaN if undefined on these rows, and None to leave the metric out."""
        raise NotImplementedError


class MeanMetric(Metric):
    """The weighted mean of a value that each row has."""

    def per_row(self, rows: Arrays) -> np.ndarray:
        raise NotImplementedError

    def state(self, rows: Arrays) -> np.ndarray:
        weights = weights_of(rows)
        return np.array([(self.per_row(rows) * weights).sum(), weights.sum()])

    def result(self, state: np.ndarray) -> float:
        total, weight = state
        return ratio_or_nan(total, weight)


class RowCount(Metric):
    def state(self, rows: Arrays) -> int:
        return len(rows["label"])

    def result(self, state: int) -> int:
        return state


class Accumulator:
    """Keeps the merged state of each of a set of named metrics."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.metrics = metrics
        self.states: dict[str, Any] = {}

    def add(self, rows: Arrays) -> None:
        self.merge({name: metric.state(rows) for name, metric in self.metrics.items()})

    def merge(self, states: Mapping[str, Any]) -> None:
        """Merge in the `states` of another accumulator, which may have only some of the metrics."""
        for name, state in states.items():
            if name in self.states:
                self.states[name] = self.metrics[name].merge(self.states[name], state)
            else:
                self.states[name] = state

    def results(self) -> Scores:
        results = {name: metric.result(self.states[name]) for name, metric in self.metrics.items()}
        return {name: result for name, result in results.items() if result is not None}


def compute_metrics(metrics: Mapping[str, Metric], rows: Arrays) -> Scores:
    """Compute the metrics of rows that are all in memory."""
    accumulator = Accumulator(metrics)
    accumulator.add(rows)
    return accumulator.results()


def weights_of(rows: Arrays) -> np.ndarray:
    if "weight" in rows:
        return rows["weight"].astype(np.float64, copy=False)
    return np.ones(len(rows["label"]))


def ratio_or_nan(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
