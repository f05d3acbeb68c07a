"""Hold lists of items by user."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorspan.bridge._arrow.ragged import concatenated_ranges, offsets_of
from tensorspan.bridge.internal import FIRST_ID

from .inputs import Arrays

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
        if rows is not None:
            offsets = np.pad(offsets, (0, rows + 1 - len(offsets)), "edge")
        return cls(stored[key], offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def pairs(self) -> Pairs:
        """The user's row number and the item's catalogue index of every entry."""
        users = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return users, self.ids.astype(np.int64) - FIRST_ID

    def filter(self, is_kept: np.ndarray) -> ItemLists:
        """Return the lists with only the entries where the mask `is_kept`, over `ids`, is true."""
        return ItemLists(self.ids[is_kept], offsets_of(is_kept)[self.offsets])

    def last(self, length: int) -> np.ndarray:
        """Return each user's last `length` ids as int32 `(users, length)`, padded with zeros at the end."""
        counts = np.minimum(self.lengths, length)
        padded = np.zeros((len(counts), length), np.int32)
        padded[np.arange(length) < counts[:, None]] = self.ids[concatenated_ranges(self.offsets[1:] - counts, counts)]
        return padded


def concatenate_pairs(first: Pairs, second: Pairs) -> Pairs:
    """Concatenate two sets of pairs, and sort them by user."""
    users = np.concatenate([first[0], second[0]])
    indices = np.concatenate([first[1], second[1]])
    order = np.argsort(users, kind="stable")
    return users[order], indices[order]


def are_in_lists(pairs: Pairs, lists: ItemLists) -> np.ndarray:
    """Return, for each (user, catalogue index) pair, whether that item is in that user's list."""
    return np.isin(_pair_keys(pairs), _pair_keys(lists.pairs))


def _pair_keys(pairs: Pairs) -> np.ndarray:
    users, indices = pairs
    return (users << 32) + indices


def find_sorted(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return the index of each key in the sorted array `sorted_keys`, or -1 if it is absent."""
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)
