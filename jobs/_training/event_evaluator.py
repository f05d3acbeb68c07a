"""Evaluate a model of events by the items that it ranks first for each user. All workers make the same calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from tensorspan.bridge.internal import FIRST_ID
from tensorspan.models.internal import ItemSearch, PyTree

from .._artifacts.run import Metrics
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Accumulator, Scores
from .._assembly.metrics.ranking import observe_rankings
from .._assembly.rankings import NO_PAIRS, ItemLists
from .._assembly.targets.next_items import NextItems, events_of
from .._assembly.targets.retrieval import MAX_QUERIES, item_tower, user_tower
from .._assembly.targets.target import Target, take_rows
from .evaluator import Evaluator
from .hardware import devices_of
from .sharded_map import EVALUATION_ROWS, for_one_batch

USERS_AT_ONCE = 1024

UserVectors = Callable[[ItemLists, np.ndarray], np.ndarray]  # from users' earlier items and their keys


@dataclass(frozen=True)
class EventEvaluator(Evaluator):
    target: NextItems

    def validate(self, params: PyTree) -> Scores:
        return self._score_model(params, self.target.items, "valid", MAX_QUERIES)

    def final_metrics(self, params: PyTree, valid: Scores) -> Metrics:
        """Return the final metrics, with those of a baseline that recommends the most popular items."""
        # As vectors of one number, the items get minus their rank by count, and every user gets 1.
        commonest_first = np.argsort(-self.target.counts, kind="stable")
        popularity = -np.argsort(commonest_first)[:, None]
        popular = self._score_rankings(popularity, lambda earlier, keys: np.ones((len(keys), 1)), "test")
        test = self._score_model(params, self.target.items, "test")
        return {"valid": valid, "test": test, "popular": popular, "curves": {}, "importance": None}

    def compare_with_parent(self, parent: Target, params: PyTree, metrics: Metrics) -> Metrics:
        """Compare with the parent run, which ranks only the items that it has learned, as its `recommend` would."""
        assert isinstance(parent, NextItems)
        scores = self._score_model(params, parent.items, "test")
        cost = self.target.monitor.cost
        return {"parent": scores, "better_than_parent": cost(metrics["test"]) < cost(scores)}

    def _score_model(self, params: PyTree, item_count: int, name: str, max_users: int | None = None) -> Scores:
        """Compute the model's ranking metrics on the set `name`, if it has learned the first `item_count` items."""
        events = events_of(self.target.config)
        predict = functools.partial(self.trainer.predict, params)
        items = []
        ids, keys = self.target.ranked_items(item_count)
        for start in range(0, len(ids), EVALUATION_ROWS):
            part = slice(start, start + EVALUATION_ROWS)
            rows = self.target.inputs.batch(self.target.rows.of_items(ids[part], keys[part]))
            results = for_one_batch(lambda batch: {"vectors": predict(batch, item_tower)}, rows, self.process_group)
            items.append(results["vectors"])

        def users(earlier: ItemLists, keys: np.ndarray) -> np.ndarray:
            rows = self.target.rows.of_users(earlier.last(events.length), self.target.rows.users.features_of(keys))
            return np.asarray(predict(self.target.inputs.batch(rows), user_tower))

        return self._score_rankings(np.concatenate(items), users, name, max_users)

    def _score_rankings(
        self, items: np.ndarray, user_vectors: UserVectors, name: str, max_users: int | None = None
    ) -> Scores:
        """Rank the item vectors `items` for the users of the set `name`, and compute the metrics.

        A set is stored in the order of its users' hashes, so its first `max_users` are a fair sample.
        """
        config = self.target.config
        k = max(config.model.recall_at)
        devices = devices_of(config.train.device)
        search = ItemSearch(items, next(device for device in devices if device.process_index == jax.process_index()))
        dataset = self.prepared.sets[name]
        user_count = min(len(dataset), max_users or len(dataset))
        users_at_once = max(USERS_AT_ONCE, config.train.lanes)
        users_per_worker = users_at_once // self.process_group.size

        def observe(stored: Arrays) -> Arrays:
            """Rank for this worker's users. The result is padded to `users_per_worker` rows."""
            earlier = ItemLists.of(stored, "earlier", users_per_worker)
            earlier = earlier.filter(earlier.ids < FIRST_ID + len(items))
            excluded = NO_PAIRS if events_of(config).repeats else earlier.pairs
            real_users = len(stored["earlier_offsets"]) - 1
            top = np.full((users_per_worker, k), -1, np.int32)
            keys = np.zeros(users_per_worker, np.int64)
            keys[:real_users] = stored.get("user", 0)
            top[:real_users] = search.best(user_vectors(earlier, keys)[:real_users], k, excluded).places
            return observe_rankings(top, ItemLists.of(stored, "wanted", users_per_worker), len(items))

        accumulator = Accumulator(self.target.metrics())
        starts = range(0, user_count, users_at_once)
        for done, start in enumerate(starts, 1):
            first = start + self.process_group.rank * users_per_worker
            own = observe(dataset[first : min(first + users_per_worker, user_count)])
            gathered = {key: np.concatenate(self.process_group.join(array)) for key, array in own.items()}
            accumulator.add(take_rows(gathered, slice(user_count - start)))
            self.console.progress("evaluating", done, len(starts))
        return accumulator.results()
