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
from .._assembly.rankings import NO_PAIRS, ItemLists, RankingMetrics, user_metrics
from .._assembly.targets.next_items import NextItems, event_batch
from .._assembly.targets.retrieval import MOST_QUERIES, item_tower, user_tower
from .._assembly.targets.target import Scores, Target
from .evaluator import Evaluator
from .hardware import devices_of
from .sharded_map import EVALUATION_ROWS, for_one_batch

Vectors = Callable[[ItemLists], np.ndarray]  # computes users' vectors from their earlier items


@dataclass(frozen=True)
class EventEvaluator(Evaluator):
    target: NextItems

    def validate(self, params: PyTree) -> Scores:
        return self._of_model(params, self.target.items, "valid", MOST_QUERIES)

    def verdict(self, params: PyTree, valid: Scores) -> Metrics:
        """Return the final metrics, with those of a baseline that recommends the most popular items."""
        popularity = -np.argsort(np.argsort(-self.target.counts, kind="stable"))[:, None]
        popular = self._ranked(popularity, lambda earlier: np.ones((len(earlier.lengths), 1)), "test")
        test = self._of_model(params, self.target.items, "test")
        return {"valid": valid, "test": test, "popular": popular, "curves": {}, "importance": None}

    def against(self, parent: Target, params: PyTree, verdict: Metrics) -> Metrics:
        """Compare with the parent run, which ranks only the items that it has learned, as its `recommend` would."""
        assert isinstance(parent, NextItems)
        scores = self._of_model(params, parent.items, "test")
        cost = self.target.monitor.cost
        return {"parent": scores, "better_than_parent": cost(verdict["test"]) < cost(scores)}

    def _of_model(self, params: PyTree, item_count: int, name: str, most_users: int | None = None) -> Scores:
        """Compute the model's ranking metrics on the set `name`, for a catalogue of the first `item_count` items."""
        events = self.target.config.data.events
        assert events is not None
        predict = functools.partial(self.trainer.predict, params)
        items = []
        for start in range(0, item_count, EVALUATION_ROWS):
            ids = FIRST_ID + np.arange(start, min(start + EVALUATION_ROWS, item_count))
            rows = event_batch(ids, np.zeros((len(ids), events.length), np.int32))
            items.append(for_one_batch(lambda batch: {"": predict(batch, item_tower)}, rows, self.team)[""])

        def users(earlier: ItemLists) -> np.ndarray:
            histories = earlier.last(events.length)
            return np.asarray(predict(event_batch(np.zeros(len(histories)), histories), user_tower))

        return self._ranked(np.concatenate(items), users, name, most_users)

    def _ranked(self, items: np.ndarray, vectors: Vectors, name: str, most_users: int | None = None) -> Scores:
        """Rank the item vectors `items` for the users of the set `name`, and compute the metrics.

        A set is stored in the order of its users' hashes, so its first `most_users` are a fair sample.
        """
        config = self.target.config
        assert config.data.events is not None
        ks = config.model.recall_at
        local_device = next(
            device for device in devices_of(config.train.device) if device.process_index == jax.process_index()
        )
        search = ItemSearch(items, local_device)
        dataset = self.prepared.sets[name]
        count = min(len(dataset), most_users or len(dataset))
        users_per_worker = EVALUATION_ROWS // self.team.size
        totals = RankingMetrics(ks, len(items))
        for start in range(0, count, EVALUATION_ROWS):
            first = start + self.team.rank * users_per_worker
            stored = dataset[first : min(first + users_per_worker, count)]
            earlier = ItemLists.of(stored, "earlier", users_per_worker)
            earlier = earlier.kept(earlier.ids < FIRST_ID + len(items))
            real_users = len(stored["earlier_offsets"]) - 1
            places = np.full((users_per_worker, max(ks)), -1, np.int32)
            excluded = NO_PAIRS if config.data.events.repeats else earlier.pairs
            places[:real_users] = search.best(vectors(earlier)[:real_users], max(ks), excluded).places
            by_user = user_metrics(places, ItemLists.of(stored, "wanted", users_per_worker), ks) | {"places": places}
            joined = {key: np.concatenate(self.team.join(array))[: count - start] for key, array in by_user.items()}
            totals.add(joined, joined["places"])
            self.console.progress("evaluating", start // EVALUATION_ROWS + 1, -(-count // EVALUATION_ROWS))
        return totals.scores()
