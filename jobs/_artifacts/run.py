"""Open the folder of a finished run."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorspan import bridge
from tensorspan.bridge import features
from tensorspan.bridge._base.cache import cache_at
from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .._config.config import Config, read_config
from .large_files import checked_bytes
from .records import RunRecord, read_record

WEIGHTS = "weights.safetensors"
METRICS = "metrics.json"
REPORT = "report.html"
FEATURES = "features"
CHECKPOINTS = "checkpoints"
DATA = "data"
USERS = "users"  # USERS and HISTORIES are datasets, in a run on events and in its prepared data.
HISTORIES = "histories"

Metrics = dict[str, Any]  # the contents of metrics.json, which users read directly


@dataclass(frozen=True)
class StoredRun:
    folder: Folder
    record: RunRecord

    @functools.cached_property
    def config(self) -> Config:
        """Return the run's config without its features, whose fitted forms are in `transform`."""
        return read_config(self.record.given | {"features": {}}, defaults=self.record.config)

    @functools.cached_property
    def transform(self) -> features.Transform:
        return features.load(self.folder.path(FEATURES), filesystem=self.folder.fs)

    @functools.cached_property
    def metrics(self) -> Metrics:
        try:
            return dict(json.loads(self.folder.read(METRICS)))
        except ValueError as error:
            raise self.folder.damaged(METRICS, error) from None

    @functools.cached_property
    def user_keys(self) -> np.ndarray:
        """Return the sorted keys of the users whose histories a run on events stores."""
        return self.dataset(USERS)[:]["key"]

    def dataset(self, name: str) -> bridge.Dataset:
        dataset = bridge.open(self.folder.path(name), filesystem=self.folder.fs)
        if dataset.digest != self.record.data.sets[name].digest:
            raise JobError(f"{self.folder.show(name)} is not the data that this run stored there. Restore it.")
        return dataset

    def weights(self) -> np.ndarray:
        """Return the verified bytes of the weights file.

        This uses the default cache, since the one in the config is a folder on the machines that trained the run.
        """
        return checked_bytes(self.folder, WEIGHTS, self.record.weights_file_sha256, cache_at(None, None))


def is_finished(folder: Folder) -> bool:
    return folder.exists(RunRecord.FILE)


def open_run(folder: Folder) -> StoredRun:
    if not is_finished(folder):
        raise JobError(f"there is no finished run at {folder.shown}: it has no {RunRecord.FILE}. Check the path.")
    return StoredRun(folder, read_record(folder, RunRecord))


def scores_by_label(scores: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return a set's scalar metrics by label, without the confusion matrix. A run's only label has the key ""."""
    has_several_labels = all(isinstance(metrics, dict) for metrics in scores.values())
    by_label = scores if has_several_labels else {"": scores}
    return {
        label: {key: value for key, value in metrics.items() if key != "confusion"}
        for label, metrics in by_label.items()
    }


def flat_scores(scores: dict[str, Any]) -> dict[str, float]:
    """Return a set's scalar metrics as one dict. With several labels, the keys look like `auc_click`."""
    flat: dict[str, float] = {}
    for label, metrics in scores_by_label(scores).items():
        suffix = f"_{label}" if label else ""
        flat |= {name + suffix: value for name, value in metrics.items()}
    return flat
