"""Access the datasets of users' histories, which prepared event data and runs on events both hold."""

from __future__ import annotations

import numpy as np

from tensorspan.bridge._base.storage import json_sha256

from .records import DataRecord
from .run import HISTORIES, USERS, StoredRun

TIMES = "times"
ITEM_FEATURES = "item_features"
USER_FEATURES = "user_features"


def history_sets(record: DataRecord) -> list[str]:
    """Return the names of the datasets that a run on events copies from its prepared data. Other runs have none."""
    return [name for name in (USERS, HISTORIES, TIMES, ITEM_FEATURES, USER_FEATURES) if name in record.sets]


def digest_of_sets(record: DataRecord) -> str:
    """Return a digest that is equal for the same events with the same split."""
    return json_sha256({name: record.sets[name].digest for name in sorted(record.sets)})


def learned_ids(run: StoredRun) -> int:
    """Return the first item id that a run on events has not trained on. Ids from there on were only held out."""
    events = run.config.data.events
    assert events is not None
    trained_ids = run.record.data.trained_ids
    if run.record.refit_steps is None and trained_ids is not None:
        return trained_ids
    return run.transform.sizes[events.item]


def user_keys(run: StoredRun) -> np.ndarray:
    """Return the sorted keys of the users whose histories a run stores. They are read once for each open run."""
    return run.user_keys
