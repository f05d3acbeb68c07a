"""Choose the rows, the target and the settings of a refit, which trains on the held-out rows too, after the metrics."""

from __future__ import annotations

import dataclasses
import math
from typing import cast

import numpy as np

from tensorspan import bridge
from tensorspan.bridge.internal import BatchRows, mix

from .._artifacts.prepared import Prepared
from .._artifacts.refit import REFIT
from .._assembly.inputs import Arrays
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.target import ROWS_AT_ONCE, Target
from .._base.errors import JobError
from .._config.config import Config

EPOCHS_SHARE = 0.25  # A refit takes this share of the epochs that the best weights took.
LEAST_EVENT_STEPS = 64  # A new item's vector starts from nothing, and an epoch of a small log has only a few steps.


def check_refit(prepared: Prepared, config: Config) -> None:
    if config.train.refit and config.data.events and REFIT not in prepared.sets:
        raise JobError(
            f"{prepared.folder.shown} has no rows for a refit. Prepare it again, or set refit = false under [train]."
        )


def refit_rows(prepared: Prepared, target: Target) -> tuple[bridge.Dataset, Target]:
    """Return the training rows together with the held-out ones, and the target to learn them by."""
    if isinstance(target, NextItems):
        refit_target = target.with_all_items()
        refit_target.start(prepared.sets[REFIT], lambda: np.zeros(0), None)
        return prepared.sets[REFIT], refit_target
    settings = target.config.train
    paths = [prepared.folder.path(name) for name in prepared.sets]
    rows = bridge.open(paths, filesystem=prepared.folder.fs, cache=settings.cache, cache_size=settings.cache_size)
    share = target.config.split.negatives
    if share < 1:
        rows = cast(bridge.Dataset, _FewerNegatives(rows, len(prepared.sets["train"]), share))
    return rows, target


def refit_config(config: Config, best_epoch: int, rows: int) -> Config:
    """Return the config of a loop without validation, whose schedule starts again."""
    epochs = math.ceil(best_epoch * EPOCHS_SHARE)
    if config.data.events:
        assert config.train.batch_size is not None
        steps_per_epoch = math.ceil(rows / config.train.batch_size)
        epochs = min(max(epochs, math.ceil(LEAST_EVENT_STEPS / steps_per_epoch)), config.train.epochs)
    train = dataclasses.replace(config.train, epochs=epochs, patience=0, plateau_factor=None)
    return dataclasses.replace(config, train=train, optimizer=dataclasses.replace(config.optimizer, warmup_steps=0))


class _FewerNegatives:
    """A view of a dataset that keeps only `share` of the negative rows from `first_held_out` on.

    The training rows were downsampled to that share, and the run's link corrects for it, so the held-out rows must
    match. The view has only the methods that the training loop calls.
    """

    def __init__(self, rows: bridge.Dataset, first_held_out: int, share: float) -> None:
        self._rows = rows
        self._first_held_out = first_held_out
        kept = []
        for start in range(first_held_out, len(rows), ROWS_AT_ONCE):
            labels = rows[start : start + ROWS_AT_ONCE]["label"]
            indices = start + np.arange(len(labels))
            kept.append(indices[(labels != 0) | (mix(indices.astype(np.uint64)) / 2.0**64 < share)])
        self._kept = np.concatenate(kept)

    def __len__(self) -> int:
        return self._first_held_out + len(self._kept)

    def _padded(self, picked: BatchRows, size: int) -> Arrays:
        indices = picked.rows.copy()
        is_held_out = indices >= self._first_held_out
        indices[is_held_out] = self._kept[indices[is_held_out] - self._first_held_out]
        return self._rows._padded(picked._replace(rows=indices), size)
