"""Predict each event's item from its user's earlier items. `_etl/event_sets.py` describes the training rows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tensorspan import bridge
from tensorspan.bridge.internal import FIRST_ID

from ..._artifacts.records import Recipe
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Events, Split
from ..architectures import architecture_of
from ..inputs import Arrays, Inputs
from ..metrics import ranking
from ..metrics.metric import Metric
from ..metrics.retrieval import CandidateCount
from .negatives import NegativeSample, NegativeSampler, with_negative_rows
from .retrieval import Retrieval
from .target import ROWS_AT_ONCE, SAMPLE_ROWS, StepContext, Target

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

MAX_FULL_SOFTMAX_ITEMS = 2048  # By default, a catalogue of up to this many items gets the full softmax.
DEFAULT_NEGATIVES = 512  # A larger catalogue gets this many sampled negatives.
MAX_K = 1000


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
        data_keys = ("label", "labels", "positive", "weight", "group", "valid", "test")
        inapplicable = [f"[data] {key}" for key in data_keys if getattr(config.data, key) not in (None, {})]
        inapplicable += [f"[split] {key}" for key, value in vars(config.split).items() if value != getattr(usual, key)]
        inapplicable += [f"[features] {name}" for name in config.features]
        if config.data.task != "binary":
            inapplicable.append("[data] task")
        if model.item not in ((), (events_of(config).item,)):
            inapplicable.append("[model] item")
        if inapplicable:
            raise JobError(
                f"{inapplicable[0]} can't apply to events, which are a user, an item and a time. Leave it out."
            )

    @classmethod
    def default_negatives(cls, config: Config, transform: bridge.features.Transform) -> int:
        items = transform.sizes[events_of(config).item] - FIRST_ID
        return MAX_FULL_SOFTMAX_ITEMS if items <= MAX_FULL_SOFTMAX_ITEMS else DEFAULT_NEGATIVES

    @classmethod
    def item_names(cls, config: Config) -> tuple[str, ...]:
        return (events_of(config).item,)

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        self._end_of_ids = recipe.trained_ids or inputs.rows

    @property
    def items(self) -> int:
        """The number of items in the catalogue. Their ids start at `FIRST_ID`."""
        return self._end_of_ids - FIRST_ID

    def with_all_items(self) -> NextItems:
        """Return the target for a refit, whose catalogue includes held-out items. Call `start` before training."""
        target = copy.copy(self)
        target._end_of_ids = self.inputs.rows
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

        return all_positions_loss if self.config.model.name == "sasrec" else super().loss()

    def training_batch(self, stored: Arrays, context: StepContext) -> Arrays:
        assert self._negatives is not None
        build = _sasrec_batch if self.config.model.name == "sasrec" else _two_tower_batch
        run_lengths = np.maximum(stored["run"], 1)[:, None]
        return build(stored["items"], run_lengths, self._negatives.sample(context), stored.get("tied"))


def events_of(config: Config) -> Events:
    """Return the settings of a job that is known to be on events."""
    assert config.data.events is not None
    return config.data.events


def event_batch(items: np.ndarray, histories: np.ndarray) -> Arrays:
    """Build the model's batch from item ids `(n,)` and histories of ids `(n, length)`."""
    return {"ids": items.astype(np.int32)[:, None], "numbers": np.zeros((len(items), 0), np.float32), "bag0": histories}


def _basket_starts(tied: np.ndarray, run_lengths: np.ndarray) -> np.ndarray:
    """Return, for each position of `(n, length)`, the first position in its run of events that has the same time."""
    positions = np.arange(tied.shape[1], dtype=np.int32)
    continues = (tied != 0) & (positions % run_lengths != 0)
    return np.maximum.accumulate(np.where(continues, 0, positions), axis=1)


def _sasrec_batch(
    items: np.ndarray, run_lengths: np.ndarray, sample: NegativeSample, tied: np.ndarray | None = None
) -> Arrays:
    """Build a batch for `all_positions_loss`, in which each row has its items and then its share of the negatives.

    Padding rows have no items, but still carry negatives.
    """
    rows, length = items.shape
    lanes, count = sample.indices.shape
    padding = [(0, 0), (0, -count % (rows // lanes))]
    negatives = np.pad(sample.indices + FIRST_ID, padding).astype(np.int32).reshape(rows, -1)
    batch = event_batch(np.zeros(rows), np.concatenate([items, negatives], axis=1))
    if tied is not None:
        batch["_basket_starts"] = _basket_starts(tied, run_lengths)
    sequences = np.arange(length, dtype=np.int32) // run_lengths
    return batch | {"_sequences": sequences, "_expected": np.pad(sample.expected, padding).reshape(rows, -1)}


def _two_tower_batch(
    items: np.ndarray, run_lengths: np.ndarray, sample: NegativeSample, tied: np.ndarray | None = None
) -> Arrays:
    """Build a two-tower batch with a row for each event, whose history is the earlier items of its run."""
    positions = np.arange(items.shape[1])
    run_starts = positions - positions % run_lengths
    # For each row and event, the positions in its run: `(rows, length, length - 1)`.
    in_run = run_starts[..., None] + positions[:-1]
    history_ends = positions if tied is None else _basket_starts(tied, run_lengths)
    is_earlier = in_run < history_ends[..., None]
    rows = np.arange(len(items))[:, None, None]
    histories = items[rows, in_run * is_earlier] * is_earlier
    event_items = items.ravel()
    batch = event_batch(event_items, histories.reshape(len(event_items), -1))
    batch |= {"_item": event_items, "_valid": event_items != 0, "label": np.ones(len(event_items), np.float32)}
    negative_ids = (sample.indices.ravel() + FIRST_ID).astype(np.int32)
    return with_negative_rows(batch, {"ids": negative_ids[:, None], "_item": negative_ids}, sample)
