"""Rank a catalogue for users in this process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import FIRST_ID, decoded, offsets_of, unnested

from .._artifacts.histories import learned_ids, user_keys
from .._artifacts.run import HISTORIES
from .._assembly.rankings import NO_PAIRS, ItemLists, Pairs, joined_pairs
from .._assembly.targets.next_items import event_batch
from .._inference.embeddings import known_values
from .._inference.towers import stored_for_tower
from .catalogue import Catalogue, find_sorted, keys_of

if TYPE_CHECKING:
    from tensorspan.models.internal import TopItems

    from .._inference.scorer import Scorer

# Each scorer caches the recommender of the last catalogue that it ranked, with that catalogue's digest.
_kept: weakref.WeakKeyDictionary[Scorer, tuple[str, Recommender]] = weakref.WeakKeyDictionary()


def recommender_for(scorer: Scorer, catalogue: Catalogue, digest: str) -> Recommender:
    if scorer not in _kept or _kept[scorer][0] != digest:
        _kept[scorer] = digest, Recommender(weakref.proxy(scorer), catalogue)
    return _kept[scorer][1]


class Recommender:
    """A top-k search over a catalogue. The item vectors are computed once, and stay on the scorer's device."""

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        from tensorspan.models.internal import ItemSearch

        self._scorer = scorer
        self._inputs = scorer.target.inputs
        self._events = scorer.run.config.data.events
        self._search = ItemSearch(scorer.tower(self._inputs.batch(catalogue.stored), "item"), scorer.device)
        keys = keys_of(catalogue.values)
        self._by_key = np.argsort(keys)
        self._keys = keys[self._by_key]

    def best(self, columns: Mapping[str, pa.Array], k: int, excluded: Pairs, start: RowLocation) -> TopItems:
        """Find each user's top `k` items, from the user tower's columns or, for events, from an id or a history."""
        events = self._events
        if events is None:
            (stored,) = stored_for_tower(self._inputs, dict(columns), list(columns), start)
            return self._search.best(self._scorer.tower(self._inputs.batch(stored), "user"), k, excluded)
        if events.history in columns:
            return self.best_after(self._given_histories(columns[events.history]), k, excluded)
        return self.best_after(self.histories(columns[events.user]), k, excluded)

    def best_after(self, histories: ItemLists, k: int, excluded: Pairs = NO_PAIRS) -> TopItems:
        """Find the top `k` items after each history. Its own items are left out, unless events may repeat."""
        assert self._events is not None
        if not self._events.repeats:
            seen = ItemLists(self._places_by_id[histories.ids - FIRST_ID] + FIRST_ID, histories.offsets)
            excluded = joined_pairs(excluded, seen.pairs)
        last = histories.last(self._events.length)
        return self._search.best(self._scorer.tower(event_batch(np.zeros(len(last)), last), "user"), k, excluded)

    def histories(self, users: pa.Array) -> ItemLists:
        """Return the users' stored histories. An unknown user's is empty."""
        rows = find_sorted(keys_of(users), user_keys(self._scorer.run))
        stored = ItemLists.of(self._stored_histories[rows[rows >= 0]], "items")
        lengths = np.zeros(len(rows), np.int64)
        lengths[rows >= 0] = stored.lengths
        return self._learned(ItemLists(stored.ids, offsets_of(lengths)))

    def _given_histories(self, lists: pa.Array) -> ItemLists:
        assert self._events is not None
        if pa.types.is_null(lists.type):
            lists = lists.cast(pa.list_(pa.null()))
        lengths, items = unnested(decoded(lists))
        return self._learned(ItemLists(self._inputs.transform._ids_of(self._events.item, items), offsets_of(lengths)))

    def _learned(self, histories: ItemLists) -> ItemLists:
        """Remove the items that the model was not trained on from the histories."""
        return histories.kept((histories.ids >= FIRST_ID) & (histories.ids < learned_ids(self._scorer.run)))

    def places(self, items: pa.Array) -> np.ndarray:
        """Return each item's index in the catalogue, or -1 if it is absent."""
        sorted_indices = find_sorted(keys_of(items), self._keys)
        return np.where(sorted_indices < 0, -1, self._by_key[sorted_indices])

    def pairs(self, lists: pa.Array) -> Pairs:
        """Convert a list of items for each user to pairs of a user's row number and a catalogue index."""
        lengths, items = unnested(decoded(lists))
        return ItemLists(self.places(items) + FIRST_ID, offsets_of(lengths)).pairs

    @functools.cached_property
    def _places_by_id(self) -> np.ndarray:
        """The catalogue index, or -1, of each item id from `FIRST_ID` on."""
        assert self._events is not None
        return self.places(known_values(self._scorer.run, self._events.item)[0].combine_chunks())

    @functools.cached_property
    def _stored_histories(self) -> bridge.Dataset:
        return self._scorer.run.dataset(HISTORIES)
