"""Choose the users whom a warm start on a short log trains on: that log's users, and a sample of the others.

The sample is replayed so that the model doesn't forget the rest of the log. All remaining histories are only copied.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.ship import ship_task

from .._artifacts.histories import TIMES, digest_of_sets
from .._artifacts.run import HISTORIES, USERS, StoredRun
from .parent_events import USERS_PER_BATCH

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

REPLAYED_PER_EVENT = 8
MIN_REPLAYED_USERS = 100
MAX_REPLAY_SHARE = 0.5  # Beyond this, training on all events costs little more.
HASH_RANGE = 1 << 40
HISTORY_COLUMNS = "row bigint, user bigint, items array<int>, times array<double>, weights array<float>"


class Replay(NamedTuple):
    """How the parent's users are divided. `is_replayed` is SQL for whether a `user` is in the sample, of that `share`.

    `active_rows` has the `row` in the parent's datasets of each user who is replayed or has new events. `resting` has
    the others' histories, with the items as ids.
    """

    share: float
    is_replayed: str
    active_rows: DataFrame
    resting: DataFrame


def choose_replay(log: DataFrame, parent: StoredRun | None) -> Replay | None:
    """Return None if the job must train on all events, as when the parent has not learned its held-out ones."""
    if parent is None or parent.record.refit_steps is None or TIMES not in parent.record.data.sets:
        return None
    if not parent.config.optimizer.average:  # Only then can new items learn faster than the others.
        return None
    users, histories, times = (parent.dataset(name) for name in (USERS, HISTORIES, TIMES))
    # The users are in the order of their hashes, so the first ones are a fair sample.
    mean_length = float(np.diff(histories[:USERS_PER_BATCH]["items_offsets"]).mean())
    replayed_users = max(REPLAYED_PER_EVENT * log.count() / mean_length, MIN_REPLAYED_USERS)
    share = replayed_users / len(users)
    if share > MAX_REPLAY_SHARE:
        return None

    salt = int(digest_of_sets(parent.record.data)[:15], 16)  # so that each day replays other users
    is_replayed = f"pmod(xxhash64(user, {salt}L), {HASH_RANGE}L) < {int(share * HASH_RANGE)}L"
    starts = log.sparkSession.range(0, len(users), USERS_PER_BATCH)
    stored = starts.mapInArrow(ship_task(functools.partial(_read_histories, users, histories, times)), HISTORY_COLUMNS)
    with_new_events = log.selectExpr("user", "true AS has_new_events").distinct()
    marked = stored.join(with_new_events, "user", "left").localCheckpoint()
    is_active = f"has_new_events IS NOT NULL OR {is_replayed}"
    resting = marked.where(f"NOT ({is_active})").select("user", "items", "times", "weights")
    return Replay(share, is_replayed, marked.where(is_active).select("row"), resting)


def _read_histories(
    users: bridge.Dataset, histories: bridge.Dataset, times: bridge.Dataset, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for start in batch.column(0).to_pylist():
            rows = slice(start, start + USERS_PER_BATCH)
            stored = users[rows] | histories[rows] | times[rows]
            offsets = stored["items_offsets"].astype(np.int32)
            weights = stored.get("weights", np.ones(offsets[-1], np.float32))
            columns = {
                "row": start + np.arange(len(stored["key"])),
                "user": stored["key"],
                "items": pa.ListArray.from_arrays(offsets, stored["items"]),
                "times": pa.ListArray.from_arrays(stored["times_offsets"].astype(np.int32), stored["times"]),
                "weights": pa.ListArray.from_arrays(offsets, weights),
            }
            yield pa.RecordBatch.from_pydict(columns)
