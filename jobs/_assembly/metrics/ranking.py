"""The metrics of each user's top items, for a run on events. A row is a user, as `observe_rankings` describes one."""

from __future__ import annotations

import numpy as np

from ..inputs import Arrays
from ..rankings import ItemLists, are_in_lists
from .metric import MeanMetric, Metric, RowCount, ratio_or_nan


def observe_rankings(top: np.ndarray, relevant: ItemLists, candidates: int) -> Arrays:
    """Compare each user's top items with their relevant ones, and return the rows that the metrics read.

    `top` has catalogue indices, `(users, k)`, with -1 for no item. `relevant` has each item once, and an id below
    `FIRST_ID` in it always counts as a miss. A user without relevant items gets the weight 0.
    """
    users = np.arange(len(top))[:, None]
    return {
        "top": top.astype(np.int32, copy=False),
        "hits": are_in_lists((users, top), relevant) & (top >= 0),
        "relevant": np.maximum(relevant.lengths, 1).astype(np.int64),
        "weight": (relevant.lengths > 0).astype(np.float64),
        "candidates": np.full(len(top), candidates),
    }


class Recall(MeanMetric):
    best = "highest"
    is_top_k = True

    def per_row(self, rows: Arrays) -> np.ndarray:
        return rows["hits"][:, : self.k].sum(axis=1) / rows["relevant"]


class Ndcg(MeanMetric):
    best = "highest"
    is_top_k = True

    def per_row(self, rows: Arrays) -> np.ndarray:
        ranks = np.arange(1, self.k + 1)
        gains = 1 / np.log2(ranks + 1)
        ideal = np.cumsum(gains)[np.minimum(rows["relevant"], self.k) - 1]
        return (rows["hits"][:, : self.k] * gains).sum(axis=1) / ideal


class Mrr(MeanMetric):
    best = "highest"
    is_top_k = True

    def per_row(self, rows: Arrays) -> np.ndarray:
        ranks = np.arange(1, self.k + 1)
        return (rows["hits"][:, : self.k] / ranks).max(axis=1)


class Coverage(Metric):
    """The share of the catalogue that is in some user's top k. The state is those items, and the catalogue's size."""

    is_top_k = True

    def state(self, rows: Arrays) -> tuple[np.ndarray, int]:
        shown = rows["top"][rows["weight"] > 0, : self.k]
        return np.unique(shown[shown >= 0]), int(rows["candidates"].max(initial=0))

    def merge(self, first: tuple[np.ndarray, int], second: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
        return np.union1d(first[0], second[0]), max(first[1], second[1])

    def result(self, state: tuple[np.ndarray, int]) -> float:
        shown, candidates = state
        return ratio_or_nan(len(shown), candidates)


class UserCount(RowCount):
    def state(self, rows: Arrays) -> int:
        return int(np.count_nonzero(rows["weight"]))
