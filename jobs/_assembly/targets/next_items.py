"""Predict each event's item from its user's earlier items. `_etl/event_sets.py` describes the training rows."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tensorspan import bridge
from tensorspan.bridge.internal import FIRST_ID, UNSEEN

from ..._artifacts.records import Recipe
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Events, Split
from ..architectures import architecture_of
from ..event_rows import EventRows, OpenSet
from ..inputs import Arrays, Inputs
from ..metrics import ranking
from ..metrics.metric import Metric
from ..metrics.retrieval import CandidateCount
from .event_batches import drawn, earlier_items, sequence_entries
from .negatives import NegativeSampler, with_negative_rows
from .retrieval import Retrieval
from .target import ROWS_AT_ONCE, SAMPLE_ROWS, StepContext, Target, map_training_sample

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

MAX_FULL_SOFTMAX_ITEMS = 2048  # By default, a catalogue of up to this many items gets the full softmax.
DEFAULT_NEGATIVES = 512  # A larger catalogue gets this many sampled negatives.
MAX_K = 1000
# With side features, a step hides these shares of the items' ids and of the users' histories.
HIDDEN_IDS = 0.2
HIDDEN_HISTORIES = 0.1


class NextItems(Retrieval):
    metric_table: ClassVar[dict[str, type[Metric]]] = {
        "recall": ranking.Recall,
        "ndcg": ranking.Ndcg,
        "mrr": ranking.Mrr,
        "coverage": ranking.Coverage,
        "candidates": CandidateCount,
        "users": ranking.UserCount,
    }
    default_monitor = "ndcg"
    compares_rows = False
    most_batch_rows = 256

    @classmethod
    def check_config(cls, config: Config) -> None:
        model = config.model
        if architecture_of(model).target != "retrieval":
            raise JobError(f"events train sasrec or two_tower, not {model.name}. Choose one, or give a label instead.")
        if config.train.monitor not in (None, *cls.monitors()):
            raise JobError(f"[train] monitor can't be {config.train.monitor!r}. Use {' or '.join(cls.monitors())}.")
        if not 0 < max(model.recall_at, default=0) <= MAX_K:
            raise JobError(f"[model] recall_at needs a k, and each can be at most {MAX_K:,}.")
        usual = Split(last=config.split.last)
        data_keys = ("label", "labels", "positive", "group", "valid", "test")
        inapplicable = [f"[data] {key}" for key in data_keys if getattr(config.data, key) not in (None, {})]
        inapplicable += [f"[split] {key}" for key, value in vars(config.split).items() if value != getattr(usual, key)]
        if (config.data.items or config.data.users) and model.name != "sasrec":
            raise JobError(f"[data] items and users need the model sasrec, not {model.name}. Leave the model out.")
        if config.data.task != "binary":
            inapplicable.append("[data] task")
        if model.item not in ((), (events_of(config).item,)):
            inapplicable.append("[model] item")
        if inapplicable:
            raise JobError(f"{inapplicable[0]} can't apply to events. Leave it out.")

    @classmethod
    def default_negatives(cls, config: Config, transform: bridge.features.Transform) -> int:
        items = transform.sizes[events_of(config).item] - FIRST_ID
        return MAX_FULL_SOFTMAX_ITEMS if items <= MAX_FULL_SOFTMAX_ITEMS else DEFAULT_NEGATIVES

    @classmethod
    def item_names(cls, config: Config, recipe: Recipe) -> tuple[str, ...]:
        return events_of(config).item, *recipe.item_columns

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        self._recipe = recipe
        self._all_ids = inputs.transform.sizes[events_of(config).item]
        self._end_of_ids = recipe.trained_ids or self._all_ids

    def open_sets(self, open_set: OpenSet) -> None:
        self.rows = EventRows(self.inputs, events_of(self.config), self._recipe, open_set)

    def model_options(self) -> dict[str, Any]:
        from tensorspan import models

        return {"item": models.Side(self._item_fields, self._item_numbers)} if self._is_sasrec else {}

    @property
    def never_replaced(self) -> tuple[str, ...]:
        """In `sasrec`, an unseen id keeps a vector near zero, as a hidden one has."""
        events = events_of(self.config)
        return (events.item, events.history) if self._is_sasrec else ()

    def sampled_weights(self, train: bridge.Dataset) -> np.ndarray | None:
        if not (self.config.data.weight and self.config.train.relative_weights):
            return None
        return map_training_sample(train, lambda stored: stored["weights"][stored["items"] != 0].astype(np.float64))

    @property
    def items(self) -> int:
        """The number of items in the catalogue. Their ids start at `FIRST_ID`."""
        return self._end_of_ids - FIRST_ID

    def ranked_items(self, learned: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the keys of the items that the metrics rank, of which the model has `learned` the first.

        With a table of items, those are all items: the vocabulary's, and then the table's others.
        """
        rows = self.rows
        if not rows.items.columns:
            return np.arange(FIRST_ID, FIRST_ID + learned), rows.item_keys[FIRST_ID : FIRST_ID + learned]
        others = rows.items.keys[rows.is_without_events]
        ids = np.concatenate([np.arange(FIRST_ID, self._all_ids), np.full(len(others), UNSEEN)])
        return ids, np.concatenate([rows.item_keys[FIRST_ID:], others])

    def with_all_items(self) -> NextItems:
        """Return the target for a refit, whose catalogue includes held-out items. Call `start` before training."""
        target = copy.copy(self)
        target._end_of_ids = self._all_ids
        return target

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], parent: Target | None) -> None:
        """Count each item's events in a sample of the training rows, and build the negative sampler from that."""
        counts = np.zeros(self._end_of_ids, np.int64)
        for start in range(0, min(len(train), SAMPLE_ROWS), ROWS_AT_ONCE):
            counts += np.bincount(train[start : start + ROWS_AT_ONCE]["items"].ravel(), minlength=len(counts))
        self.counts = counts[FIRST_ID:]
        count = self.config.train.sampled_negatives
        assert count is not None
        self._negatives = NegativeSampler(self.counts, count, self.config.train.seed)

    def loss(self) -> Loss:
        from tensorspan.models.internal import all_positions_loss

        if not self._is_sasrec:
            return super().loss()
        assert self._negatives is not None
        events = events_of(self.config)
        horizon = self.config.train.horizon or 1
        skips_seen = horizon > 1 and not events.repeats  # For the next item alone, that gains too little for its time.
        return functools.partial(all_positions_loss, events.length + 1, self._negatives.count, horizon, skips_seen)

    def training_batch(self, stored: Arrays, context: StepContext) -> Arrays:
        """Build a batch with a row for each event, and then one for each negative."""
        assert self._negatives is not None
        items = stored["items"].ravel()
        users = stored["users"].ravel() if "users" in stored else None
        weights = stored["weights"].ravel() / self._mean_weight if "weights" in stored else items != 0
        histories = np.zeros((len(items), 0), np.int32) if self._is_sasrec else earlier_items(stored)
        events = self.inputs.batch(self.rows.of_events(items, histories, users))
        events |= {"_item": items, "_valid": items != 0, "label": weights.astype(np.float32)}
        if self._is_sasrec:
            events |= sequence_entries(stored)
        seed = self.config.train.seed
        if users is not None:
            events["_hides_history"] = drawn(users + items, HIDDEN_HISTORIES, seed, context.step)

        sample = self._negatives.sample(context)
        ids = (sample.indices.ravel() + FIRST_ID).astype(np.int32)
        no_histories = np.zeros((len(ids), histories.shape[1]), np.int32)
        no_users = None if users is None else np.zeros(len(ids), np.int64)
        negatives = self.inputs.batch(self.rows.of_events(ids, no_histories, no_users)) | {"_item": ids}
        batch = with_negative_rows(events, negatives, sample)
        if self.rows.items.columns:  # An item is hidden in all of its rows, so that it competes by its features alone.
            batch["_hides_id"] = drawn(batch["_item"], HIDDEN_IDS, seed, context.step)
        return batch

    @property
    def _is_sasrec(self) -> bool:
        return self.config.model.name == "sasrec"


def events_of(config: Config) -> Events:
    """Return the settings of a job that is known to be on events."""
    assert config.data.events is not None
    return config.data.events
