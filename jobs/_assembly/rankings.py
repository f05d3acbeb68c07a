"""Lists of items by user, and the metrics of a ranking against them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorspan.bridge.internal import FIRST_ID, concatenated_ranges, offsets_of

from .inputs import Arrays
from .targets.target import Scores, ratio_or_nan

BY_USER = ("recall", "ndcg", "mrr")

Pairs = tuple[np.ndarray, np.ndarray]  # rows of users, and places in the catalogue
NO_PAIRS: Pairs = (np.zeros(0, np.int64), np.zeros(0, np.int64))


class ItemLists(NamedTuple):
    """User `i` has `ids[offsets[i] : offsets[i + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, stored: Arrays, key: str, rows: int | None = None) -> ItemLists:
        """From a dataset's ragged key, with empty lists up to so many `rows`."""
        offsets = stored[f"{key}_offsets"]
        return cls(stored[key], offsets if rows is None else np.pad(offsets, (0, rows + 1 - len(offsets)), "edge"))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def pairs(self) -> Pairs:
        """Each entry's user, and its place in the catalogue."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths), self.ids.astype(np.int64) - FIRST_ID

    def kept(self, is_kept: np.ndarray) -> ItemLists:
        return ItemLists(self.ids[is_kept], offsets_of(is_kept)[self.offsets])

    def last(self, length: int) -> np.ndarray:
        """`(users, length)`, padded at the end."""
        counts = np.minimum(self.lengths, length)
        padded = np.zeros((len(counts), length), np.int32)
        padded[np.arange(length) < counts[:, None]] = self.ids[concatenated_ranges(self.offsets[1:] - counts, counts)]
        return padded


def joined_pairs(first: Pairs, second: Pairs) -> Pairs:
    """Return the pairs of both, by rising user."""
    users, places = (np.concatenate(parts) for parts in zip(first, second, strict=True))
    order = np.argsort(users, kind="stable")
    return users[order], places[order]


def are_among(pairs: Pairs, lists: ItemLists) -> np.ndarray:
    """Whether each user, in `pairs`, has that place of the catalogue in their list."""
    cells, known = ((users << 32) + places for users, places in (pairs, lists.pairs))
    return np.isin(cells, known)


def user_metrics(places: np.ndarray, wanted: ItemLists, ks: Sequence[int]) -> Arrays:
    """`places` has the users' best, `(n, max(ks))`. `wanted` has each item once. An id below `FIRST_ID` is a miss."""
    hits = are_among((np.arange(len(places))[:, None], places), wanted) & (places >= 0)
    counts = np.maximum(wanted.lengths, 1)
    ranks = np.arange(1, places.shape[1] + 1)
    gains = 1 / np.log2(ranks + 1)
    found = {}
    for k in ks:
        found[f"recall@{k}"] = hits[:, :k].sum(axis=1) / counts
        found[f"ndcg@{k}"] = (hits * gains)[:, :k].sum(axis=1) / np.cumsum(gains)[np.minimum(counts, k) - 1]
        found[f"mrr@{k}"] = (hits / ranks)[:, :k].max(axis=1)
    return found


class RankingMetrics:
    """The metrics of all users that are added, for a catalogue of so many `items`."""

    def __init__(self, ks: Sequence[int], items: int) -> None:
        self._sums = {f"{name}@{k}": 0.0 for k in ks for name in BY_USER}
        self._is_shown = {k: np.zeros(items + 1, bool) for k in ks}  # the last is for the place -1
        self._items = items
        self._users = 0

    def add(self, by_user: Arrays, places: np.ndarray) -> None:
        for name in self._sums:
            self._sums[name] += float(by_user[name].sum())
        for k, is_shown in self._is_shown.items():
            is_shown[places[:, :k]] = True
        self._users += len(places)

    def scores(self) -> Scores:
        scores: Scores = {}
        for k, is_shown in self._is_shown.items():
            scores |= {f"{name}@{k}": ratio_or_nan(self._sums[f"{name}@{k}"], self._users) for name in BY_USER}
            scores[f"coverage@{k}"] = ratio_or_nan(is_shown[:-1].sum(), self._items)
        return scores | {"candidates": self._items, "users": self._users}
