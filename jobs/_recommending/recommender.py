"""Rank a catalogue for users in this process."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._arrow.lists import decoded, unnested
from tensorspan.bridge._arrow.ragged import offsets_of
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.features import Crossed
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.histories import learned_ids, user_keys
from .._artifacts.run import HISTORIES, StoredRun
from .._assembly.inputs import Arrays
from .._assembly.rankings import NO_PAIRS, ItemLists, Pairs, concatenate_pairs, find_sorted
from .._assembly.targets.next_items import NextItems, events_of
from .._base.console import Console
from .._base.errors import JobError
from .._inference.embeddings import known_values
from .._inference.towers import columns_read, stored_for_tower
from .._tasks.registry import task_of
from .arguments import check_history, check_single_ids
from .catalogue import Catalogue, catalogue_of, item_column, keys_of
from .known_ids import check_known_histories, check_known_users

if TYPE_CHECKING:
    from tensorspan.models.internal import TopItems

    from .._inference.scorer import Scorer

USERS_AT_ONCE = 1 << 13
DEFAULT_K = 10


class Recommender:
    """A top-k search over a catalogue, for users who are described by their features.

    The item vectors are computed once, and stay on the scorer's device. The static methods need no model, so that a
    driver without JAX can call them.
    """

    @staticmethod
    def user_columns(run: StoredRun, names: Sequence[str]) -> list[str]:
        """Return the columns to read of a table of users, which has the columns `names`."""
        return columns_read(run, "user")

    @staticmethod
    def user_id_column(run: StoredRun, candidates: Sequence[str]) -> str:
        """Return the column that identifies a user. It is the one of `candidates` with the most ids."""
        transform = run.transform
        sizes: dict[str, int] = {}
        for name, feature in transform.features.items():
            if name in transform.sizes and name not in transform.multi and not isinstance(feature, Crossed):
                column = feature.column or name
                sizes[column] = max(transform.sizes[name], sizes.get(column, 0))
        id_names = [name for name in columns_read(run, "user") if name in sizes]
        usable = [name for name in id_names if name in candidates]
        if not usable:
            raise JobError(
                f"exclude needs the user's id, as one of the columns {id_names} that users has, and "
                f"{item_column(run)!r}."
            )
        return max(usable, key=sizes.__getitem__)

    @staticmethod
    def check_user_column(
        run: StoredRun, names: Sequence[str], name: str, type: pa.DataType, values: Iterable[pa.Array]
    ) -> None:
        """Raise `JobError` if one of the `user_columns`, `names`, is wrong in a way that features wouldn't notice."""

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        from tensorspan.models.internal import ItemSearch

        self.digest = catalogue.digest
        self._scorer = scorer
        self._inputs = scorer.target.inputs
        self._search = ItemSearch(self.item_vectors(catalogue.stored), scorer.device)
        keys = keys_of(catalogue.values)
        self._indices_by_key = np.argsort(keys)
        self._sorted_keys = keys[self._indices_by_key]

    def item_vectors(self, stored: Arrays) -> np.ndarray:
        return self._scorer.tower(self._inputs.batch(stored), "item")

    def top_items(self, columns: Mapping[str, pa.Array], k: int, excluded: Pairs, start: RowLocation) -> TopItems:
        """Find each user's top `k` items, from the `user_columns`."""
        (stored,) = stored_for_tower(self._inputs, dict(columns), list(columns), start)
        return self._search.best(self._scorer.tower(self._inputs.batch(stored), "user"), k, excluded)

    def indices_of(self, items: pa.Array) -> np.ndarray:
        """Return each item's index in the catalogue, or -1 if it is absent."""
        sorted_indices = find_sorted(keys_of(items), self._sorted_keys)
        return np.where(sorted_indices < 0, -1, self._indices_by_key[sorted_indices])

    def pairs(self, lists: pa.Array) -> Pairs:
        """Convert a list of items for each user to pairs of a user's row number and a catalogue index."""
        lengths, items = unnested(decoded(lists))
        return ItemLists(self.indices_of(items) + FIRST_ID, offsets_of(lengths)).pairs


class EventRecommender(Recommender):
    """A recommender for users who are described by a history and side features: given ones, or those of their id."""

    @staticmethod
    def user_columns(run: StoredRun, names: Sequence[str]) -> list[str]:
        events = events_of(run.config)
        side = run.record.data.user_columns
        given_side = side if not set(side).isdisjoint(names) else []
        if events.history not in names:
            return given_side if given_side and events.user not in names else [events.user, *given_side]
        needs_id = side and not given_side and events.user in names
        return [events.history, events.user] if needs_id else [events.history, *given_side]

    @staticmethod
    def user_id_column(run: StoredRun, candidates: Sequence[str]) -> str:
        return events_of(run.config).user

    @staticmethod
    def check_user_column(
        run: StoredRun, names: Sequence[str], name: str, type: pa.DataType, values: Iterable[pa.Array]
    ) -> None:
        events = events_of(run.config)
        if name == events.history:
            check_history(name, type)
            check_known_histories(run, values)
        elif name == events.user:
            check_single_ids("users", name, type)
            if len(names) == 1:  # Otherwise the users may well all be new, and still get lists of their own.
                check_known_users(run, values)

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        super().__init__(scorer, catalogue)
        assert isinstance(scorer.target, NextItems)
        self._rows = scorer.target.rows
        self._events = events_of(scorer.run.config)

    def top_items(self, columns: Mapping[str, pa.Array], k: int, excluded: Pairs, start: RowLocation) -> TopItems:
        """Find each user's top `k` items. Those of the user's history are left out, unless events may repeat."""
        count = len(next(iter(columns.values())))
        users = columns.get(self._events.user, pa.nulls(count))
        if self._events.history in columns:
            lists = _as_lists(columns[self._events.history])
            histories = self._given_histories(lists)
            seen = self.pairs(lists)
        else:
            histories = self.histories(users)
            seen = ItemLists(self._indices_by_id[histories.ids - FIRST_ID] + FIRST_ID, histories.offsets).pairs
        if not self._events.repeats:
            excluded = concatenate_pairs(excluded, seen)
        last = self._only_learned(histories).last(self._events.length)
        stored = self._rows.of_users(last, self._side_features(columns, users, start))
        return self._search.best(self._scorer.tower(self._inputs.batch(stored), "user"), k, excluded)

    def _side_features(self, columns: Mapping[str, pa.Array], users: pa.Array, start: RowLocation) -> Arrays:
        table = self._rows.users
        if not table.columns:
            return {}
        if table.columns[0] in columns:
            return table.transform._applied({name: columns[name] for name in table.columns}, start)
        return table.features_of(keys_of(users))

    def histories(self, users: pa.Array) -> ItemLists:
        """Return the users' stored histories. An unknown user's is empty."""
        rows = find_sorted(keys_of(users), user_keys(self._scorer.run))
        stored = ItemLists.of(self._stored_histories[rows[rows >= 0]], "items")
        lengths = np.zeros(len(rows), np.int64)
        lengths[rows >= 0] = stored.lengths
        return ItemLists(stored.ids, offsets_of(lengths))

    def _given_histories(self, lists: pa.Array) -> ItemLists:
        lengths, items = unnested(decoded(lists))
        ids = self._inputs.transform._ids_of(self._events.item, items)
        return ItemLists(ids, offsets_of(lengths))

    def _only_learned(self, histories: ItemLists) -> ItemLists:
        """Remove the items that the model was not trained on from the histories."""
        return histories.filter((histories.ids >= FIRST_ID) & (histories.ids < learned_ids(self._scorer.run)))

    @functools.cached_property
    def _indices_by_id(self) -> np.ndarray:
        """The catalogue index, or -1, of each item id from `FIRST_ID` on."""
        values, _ = known_values(self._scorer.run, self._events.item)
        return self.indices_of(values.combine_chunks())

    @functools.cached_property
    def _stored_histories(self) -> bridge.Dataset:
        return self._scorer.run.dataset(HISTORIES)


def _as_lists(lists: pa.Array) -> pa.Array:
    return lists.cast(pa.list_(pa.null())) if pa.types.is_null(lists.type) else lists


# The keys are the values of `Task.row_kind`.
RECOMMENDERS: dict[str, type[Recommender]] = {"example": Recommender, "event": EventRecommender}

_last_used: weakref.WeakKeyDictionary[Scorer, dict[type, Recommender]] = weakref.WeakKeyDictionary()
_default_catalogues: weakref.WeakKeyDictionary[Scorer, Catalogue] = weakref.WeakKeyDictionary()


def recommender_class(run: StoredRun) -> type[Recommender]:
    return RECOMMENDERS[task_of(run.config).row_kind]


def recommender_for(scorer: Scorer, catalogue: Catalogue, kind: type[Recommender] | None = None) -> Recommender:
    """Return a recommender for this catalogue. Each scorer keeps the last one of each `kind`, by default the run's."""
    kind = kind or recommender_class(scorer.run)
    by_kind = _last_used.setdefault(scorer, {})
    recommender = by_kind.get(kind)  # Another thread may replace the entry, so it is read only once.
    if recommender is None or recommender.digest != catalogue.digest:
        recommender = by_kind[kind] = kind(weakref.proxy(scorer), catalogue)
    return recommender


def default_catalogue(scorer: Scorer) -> Catalogue:
    """Return the catalogue of the items of training, which each scorer builds once."""
    if scorer not in _default_catalogues:
        _default_catalogues[scorer] = catalogue_of(scorer.run, None, Console(False))
    return _default_catalogues[scorer]


def warm_up_search(scorer: Scorer) -> None:
    """Compute the default items' vectors, and compile the user tower and the search. A run may have no such items."""
    with contextlib.suppress(JobError):
        recommender = recommender_for(scorer, default_catalogue(scorer))
        columns = {name: pa.nulls(1) for name in recommender.user_columns(scorer.run, [])}
        recommender.top_items(columns, DEFAULT_K, NO_PAIRS, RowLocation(0))
