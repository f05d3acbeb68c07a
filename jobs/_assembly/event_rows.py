"""Lay out events as rows of prepared data, with the features of their items and users from the side tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.histories import ITEM_FEATURES, USER_FEATURES
from .._artifacts.records import Recipe
from .._config.settings import Events
from .inputs import Arrays, Inputs
from .rankings import find_sorted

ROWS_AT_ONCE = 1 << 14

OpenSet = Callable[[str], bridge.Dataset]


def side_keys(transform: Transform) -> dict[str, str]:
    """Map the keys of a side table's dataset to the outputs of its transform. Users' names are never keys."""
    return {f"f{index}": output for index, output in enumerate(transform.spec)}


class SideTable:
    """The encoded features of items or of users, by the key of their id. Without `columns`, it has no features.

    Its dataset is sorted by `key`, and is only opened when a row is needed.
    """

    def __init__(
        self, transform: Transform, columns: Sequence[str], open_dataset: Callable[[], bridge.Dataset]
    ) -> None:
        self.columns = columns
        self._whole_transform = transform
        self._open_dataset = open_dataset

    @functools.cached_property
    def transform(self) -> Transform:
        return self._whole_transform._of_columns(self.columns)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        if not self.columns:
            return np.zeros(0, np.int64)
        return np.concatenate([batch["key"] for batch in self._dataset.batches(ROWS_AT_ONCE)])

    def ids(self) -> pa.Array:
        """Return each row's id as text. Only the items' table stores those."""
        parts = [pa.array(batch["id"].tolist(), pa.large_string()) for batch in self._dataset.batches(ROWS_AT_ONCE)]
        return pa.concat_arrays(parts)

    def missing(self, count: int) -> Arrays:
        """Return the features of `count` rows in which every column is missing."""
        return {name: np.repeat(row, count, axis=0) for name, row in self._missing_row.items()}

    def features_of(self, keys: np.ndarray) -> Arrays:
        """Return the features for each key. A key without a row gets those of missing values."""
        if not self.columns:
            return {}
        rows, inverse = np.unique(find_sorted(keys, self.keys), return_inverse=True)
        stored = self._dataset[rows.clip(0)]
        features = {}
        for key, name in self._outputs.items():
            distinct = stored[key].copy()
            # A missing list is all padding, whatever its width.
            distinct[rows < 0] = self._missing_row[name] if self._missing_row[name].size else 0
            features[name] = distinct[inverse]
        return features

    @functools.cached_property
    def _dataset(self) -> bridge.Dataset:
        return self._open_dataset()

    @functools.cached_property
    def _outputs(self) -> dict[str, str]:
        return side_keys(self.transform)

    @functools.cached_property
    def _missing_row(self) -> Arrays:
        return self.transform.apply([dict.fromkeys(self.columns)]) if self.columns else {}


class EventRows:
    """Builds rows of prepared data from items' ids, histories, and the features of the side tables."""

    def __init__(self, inputs: Inputs, events: Events, recipe: Recipe, open_set: OpenSet) -> None:
        self._inputs = inputs
        self._events = events
        self.items = SideTable(inputs.transform, recipe.item_columns, functools.partial(open_set, ITEM_FEATURES))
        self.users = SideTable(inputs.transform, recipe.user_columns, functools.partial(open_set, USER_FEATURES))

    @functools.cached_property
    def item_keys(self) -> np.ndarray:
        """The key of each item id. The reserved ids have the key 0."""
        keys = self._inputs.transform._fitted[self._events.item]["key"].to_numpy()
        return np.concatenate([np.zeros(FIRST_ID, np.int64), keys])

    @functools.cached_property
    def is_without_events(self) -> np.ndarray:
        """Whether each row of the items' table is of an item that is in no event."""
        return ~np.isin(self.items.keys, self.item_keys)

    def of_events(self, ids: np.ndarray, histories: np.ndarray, user_keys: np.ndarray | None = None) -> Arrays:
        """Build a row for each item id `(n,)`, with its history `(n, length)` and its user."""
        items = self.items.features_of(self.item_keys[ids]) if self.items.columns else {}
        users = self.users.missing(len(ids)) if user_keys is None else self.users.features_of(user_keys)
        return self._packed(ids, histories, items | users)

    def of_items(self, ids: np.ndarray, keys: np.ndarray) -> Arrays:
        """Build rows for the item tower. An item with the id of unseen values may still have features, by its key."""
        histories = np.zeros((len(ids), self._events.length), np.int32)
        return self._packed(ids, histories, self.items.features_of(keys) | self.users.missing(len(ids)))

    def of_users(self, histories: np.ndarray, features: Arrays) -> Arrays:
        """Build rows for the user tower, with these features of `users`."""
        return self._packed(np.zeros(len(histories)), histories, self.items.missing(len(histories)) | features)

    def _packed(self, ids: np.ndarray, histories: np.ndarray, features: Arrays) -> Arrays:
        return self._inputs.pack(features | {self._events.item: ids.astype(np.int32), self._events.history: histories})
