"""Hold lists of items by user, and compute ranking metrics against them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorspan.bridge.internal import FIRST_ID, concatenated_ranges, offsets_of

from .inputs import Arrays
from .targets.target import Scores, ratio_or_nan

BY_USER = ("recall", "ndcg", "mrr")

Pairs = tuple[np.ndarray, np.ndarray]  # (user, item) pairs, as users' row numbers and items' catalogue indices
NO_PAIRS: Pairs = (np.zeros(0, np.int64), np.zeros(0, np.int64))


class ItemLists(NamedTuple):
    """A ragged list of item ids for each user. User `i` has `ids[offsets[i] : offsets[i + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, stored: Arrays, key: str, rows: int | None = None) -> ItemLists:
        """Read the ragged `key` of a dataset's rows, and append empty lists until there are `rows` lists."""
        offsets = stored[f"{key}_offsets"]
        return cls(stored[key], offsets if rows is None else np.pad(offsets, (0, rows + 1 - len(offsets)), "edge"))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def pairs(self) -> Pairs:
        """The user's row number and the item's catalogue index of every entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths), self.ids.astype(np.int64) - FIRST_ID

    def kept(self, is_kept: np.ndarray) -> ItemLists:
        """Return the lists with only the entries where the mask `is_kept`, over `ids`, is true."""
        return ItemLists(self.ids[is_kept], offsets_of(is_kept)[self.offsets])

    def last(self, length: int) -> np.ndarray:
        """Return each user's last `length` ids as int32 `(users, length)`, padded with zeros at the end."""
        counts = np.minimum(self.lengths, length)
        padded = np.zeros((len(counts), length), np.int32)
        padded[np.arange(length) < counts[:, None]] = self.ids[concatenated_ranges(self.offsets[1:] - counts, counts)]
        return padded


def joined_pairs(first: Pairs, second: Pairs) -> Pairs:
    """Concatenate two sets of pairs, and sort them by user."""
    users, places = (np.concatenate(parts) for parts in zip(first, second, strict=True))
    order = np.argsort(users, kind="stable")
    return users[order], places[order]


def are_among(pairs: Pairs, lists: ItemLists) -> np.ndarray:
    """Return, for each (user, catalogue index) pair, whether that item is in that user's list."""
    pair_keys, list_keys = ((users << 32) + places for users, places in (pairs, lists.pairs))
    return np.isin(pair_keys, list_keys)


def user_metrics(places: np.ndarray, wanted: ItemLists, ks: Sequence[int]) -> Arrays:
    """Compute each user's recall, NDCG and MRR at every k, as arrays `(n,)`.

    `places` has the catalogue indices of each user's top items, `(n, max(ks))`. `wanted` has the relevant items, each
    once. A relevant id below `FIRST_ID` always counts as a miss.
    """
    hits = are_among((np.arange(len(places))[:, None], places), wanted) & (places >= 0)
    counts = np.maximum(wanted.lengths, 1)
    ranks = np.arange(1, places.shape[1] + 1)
    gains = 1 / np.log2(ranks + 1)
    metrics = {}
    for k in ks:
        metrics[f"recall@{k}"] = hits[:, :k].sum(axis=1) / counts
        metrics[f"ndcg@{k}"] = (hits * gains)[:, :k].sum(axis=1) / np.cumsum(gains)[np.minimum(counts, k) - 1]
        metrics[f"mrr@{k}"] = (hits / ranks)[:, :k].max(axis=1)
    return metrics


class RankingMetrics:
    """Accumulate the mean of per-user metrics, and the coverage of a catalogue of `items` items."""

    def __init__(self, ks: Sequence[int], items: int) -> None:
        self._sums = {f"{name}@{k}": 0.0 for k in ks for name in BY_USER}
        # The extra last entry absorbs the index -1, which means no item.
        self._is_shown = {k: np.zeros(items + 1, bool) for k in ks}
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
