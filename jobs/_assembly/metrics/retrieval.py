"""The metrics of retrieval from a table. A row has the `rank` of its item among `candidates`, or 0 for no rank."""

from __future__ import annotations

import numpy as np

from ..inputs import Arrays
from .metric import MeanMetric, Metric, RowCount, weights_of


class RecallByRank(MeanMetric):
    best = "highest"
    is_top_k = True

    def state(self, rows: Arrays) -> np.ndarray:
        is_ranked = rows["rank"] != 0
        return super().state({"rank": rows["rank"][is_ranked], "weight": weights_of(rows)[is_ranked]})

    def per_row(self, rows: Arrays) -> np.ndarray:
        return np.where(np.isnan(rows["rank"]), np.nan, rows["rank"] <= self.k)


class RankedRowCount(RowCount):
    def state(self, rows: Arrays) -> int:
        return int(np.count_nonzero(rows["rank"]))


class CandidateCount(Metric):
    """The number of items that were ranked, which every row has as `candidates`."""

    def state(self, rows: Arrays) -> int:
        return int(rows["candidates"].max(initial=0))

    def merge(self, first: int, second: int) -> int:
        return max(first, second)

    def result(self, state: int) -> int:
        return state
