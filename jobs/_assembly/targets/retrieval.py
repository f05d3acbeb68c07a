"""Retrieve each row's item from among the items of the other rows. With a label, only positive rows count."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tensorspan import bridge
from tensorspan.bridge._base.hashing import mix

from ..._artifacts.records import Recipe
from ..._base.errors import JobError
from ..._config.config import Config
from ..inputs import Arrays, Inputs, resolve_features
from ..metrics import retrieval
from ..metrics.metric import Metric, weights_of
from .negatives import NegativeSampler, with_negative_rows
from .target import Curves, Forward, StepContext, Target, label_arrays, map_training_sample

if TYPE_CHECKING:
    import jax

    from tensorspan.models import TwoTower
    from tensorspan.models.internal import Batch, Loss

MAX_QUERIES = 50_000  # the most rows that are ranked in an evaluation during training
MAX_ARRAY_WIDTH = 1 << 20  # the columns reserved for each array of an item when it is hashed


class Retrieval(Target):
    meaning = "score"
    metric_table: ClassVar[dict[str, type[Metric]]] = {
        "recall": retrieval.RecallByRank,
        "candidates": retrieval.CandidateCount,
        "rows": retrieval.RankedRowCount,
    }
    default_monitor = "recall"
    needs_label = False
    compares_rows = True
    retrieves = True

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if not (config.model.item and config.model.recall_at):
            raise JobError('two_tower needs an item\'s columns, as [model] item = ["item_id"], and a k in recall_at.')

    @classmethod
    def inapplicable_keys(cls, config: Config) -> dict[str, bool]:
        label_keys = {"[data] task": config.data.task != "binary", "[data] labels": bool(config.data.labels)}
        return super().inapplicable_keys(config) | {"[data] positive": False} | label_keys

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        item_features = resolve_features(inputs.features, self.item_names(config, recipe), "item")
        self._item_fields, self._item_numbers = inputs.places(item_features)
        self._max_queries: int | None = None
        self._negatives: NegativeSampler | None = None

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], parent: Target | None) -> None:
        """Estimate each item's frequency from a sample of the training rows, and set up any negative sampler."""
        keys = map_training_sample(train, lambda stored: self._item_keys(self.inputs.batch(stored)))
        self._keys, first_rows, counts = np.unique(keys, return_index=True, return_counts=True)
        self._shares = (counts / len(keys)).astype(np.float32)
        self._unseen_share = np.float32(0.5 / len(keys))
        self._max_queries = MAX_QUERIES
        count = self.config.train.sampled_negatives
        if count:
            self._negatives = NegativeSampler(counts, count, self.config.train.seed)
            self._catalogue = self.inputs.batch(train[first_rows]) | {"_item": self._keys.astype(np.uint32)}

    def loss(self) -> Loss:
        from tensorspan import models
        from tensorspan.models.internal import sampled_rows_loss

        if self._negatives is None:
            return models.in_batch_loss
        return functools.partial(sampled_rows_loss, self._negatives.count)

    def training_batch(self, stored: Arrays, context: StepContext) -> Arrays:
        if self._negatives is None:
            return self.batch(stored)
        sample = self._negatives.sample(context)
        negatives = {key: array[sample.indices.ravel()] for key, array in self._catalogue.items()}
        return with_negative_rows(self.batch(stored), negatives, sample)

    def batch(self, stored: Arrays) -> Arrays:
        """Add each row's item hash as `_item`, and that item's frequency in training as `_item_share`."""
        batch = super().batch(stored)
        keys = self._item_keys(batch)
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        shares = np.where(self._keys[indices] == keys, self._shares[indices], self._unseen_share)
        return batch | {"_item": keys.astype(np.uint32), "_item_share": shares}

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        batch = self.inputs.batch(stored)
        users, items = forward(batch, both_towers)
        return label_arrays(stored) | {"user_vector": users, "item_vector": items, "item_key": self._item_keys(batch)}

    def observe_no_rows(self) -> Arrays:
        vectors = np.zeros((0, self.config.model.embedding_dim), np.float32)
        keys = np.zeros(0, np.uint64)
        return self._no_label_arrays | {"user_vector": vectors, "item_vector": vectors, "item_key": keys}

    def with_ranks(self, observed: Arrays) -> Arrays:
        """Rank each row's item among the set's distinct items."""
        keys, first_rows = np.unique(observed["item_key"], return_index=True)
        return rank_items(observed, keys, observed["item_vector"][first_rows], self._max_queries)

    def curves(self, observed: Arrays) -> Curves:
        return {}

    def _item_keys(self, batch: Arrays) -> np.ndarray:
        """Hash each row's item features to uint64 `(n,)`. Rows that look alike to the item tower get equal keys."""
        single_fields = batch["ids"].shape[1]
        fields = [field for field in self._item_fields if field < single_fields]
        bags = [field - single_fields for field in self._item_fields if field >= single_fields]
        parts = [batch["ids"][:, fields], batch["numbers"][:, self._item_numbers]]
        for bag in bags:
            parts += [batch[name] for name in (f"bag{bag}", f"weights{bag}") if name in batch]
        keys = np.zeros(len(batch["ids"]), np.uint64)
        offset = 0
        for part in parts:
            cells = np.ascontiguousarray(part).view(np.uint32).astype(np.uint64)
            salts = np.arange(offset, offset + part.shape[1], dtype=np.uint64) << np.uint64(32)
            # Zeros are skipped, so that the amount of padding doesn't change the key.
            keys += (mix(cells + salts) * (cells != 0)).sum(axis=1)
            offset += MAX_ARRAY_WIDTH
        return keys


def rank_items(observed: Arrays, keys: np.ndarray, vectors: np.ndarray, max_queries: int | None = None) -> Arrays:
    """Return the rows that the metrics read, with the `rank` of each row's item among the candidates.

    The candidates have the sorted `keys`, and the `vectors`. Only the first `max_queries` positive rows are ranked.
    """
    from tensorspan.models.internal import ranks_among

    queries = np.flatnonzero((observed["label"] == 1) & (weights_of(observed) > 0))[:max_queries]
    ranks = np.zeros(len(observed["label"]))
    own_items = np.searchsorted(keys, observed["item_key"][queries])
    ranks[queries] = ranks_among(observed["user_vector"][queries], vectors, own_items)
    return label_arrays(observed) | {"rank": ranks, "candidates": np.full(len(ranks), len(keys))}


def both_towers(model: TwoTower, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return model.towers(batch)


def user_tower(model: TwoTower, batch: Batch) -> jax.Array:
    return model.towers(batch)[0]


def item_tower(model: TwoTower, batch: Batch) -> jax.Array:
    return model.towers(batch)[1]
