"""Merge an event log with the events that the parent run of a warm start has stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._arrow.ragged import concatenated_ranges
from tensorspan.bridge._base.ship import ship_task
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.histories import TIMES
from .._artifacts.run import HISTORIES, USERS, StoredRun
from .._config.settings import Events
from .event_log import DOUBLES_PER_TIME

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# An event's status says whether the parent never had it, held it out, or trained on it.
NEW = 0
HELD_OUT = 1
TRAINED = 2

USERS_PER_BATCH = 1 << 13


def with_parents_events(log: DataFrame, parent: StoredRun, events: Events, rows: DataFrame | None) -> DataFrame:
    """Return the distinct `user`, `item` and `time` of both sources, each with its `weight` and `status`.

    `rows` has the row numbers of the parent's users to read, and by default all are. Items become text. A stored event
    without a time counts as the same event as the log's first one of that user and item, if there is one.
    """
    query = f"""
        WITH distinct_events AS (
            SELECT user, item, time, max(weight) AS weight, max(status) AS status,
                time[0] = double('-inf') AS is_untimed
            FROM (
                SELECT /*+ REPARTITION(user) */ * FROM (
                    SELECT user, CAST(item AS STRING) AS item, time, weight, {NEW} AS status FROM {{log}}
                    UNION ALL SELECT * FROM {{stored}}
                )
            )
            GROUP BY user, item, time
        ),
        counted AS (
            SELECT *,
                count_if(is_untimed) OVER (PARTITION BY user, item) AS untimed,
                count_if(status = {NEW}) OVER (PARTITION BY user, item) AS fresh,
                row_number() OVER (PARTITION BY user, item, status = {NEW}, is_untimed ORDER BY time) AS occurrence
            FROM distinct_events
        )
        SELECT user, item, time, weight, IF(status = {NEW} AND occurrence <= untimed, {TRAINED}, status) AS status
        FROM counted WHERE NOT is_untimed OR occurrence <= untimed - fresh
    """
    reader = _EventReader(
        users=parent.dataset(USERS),
        histories=parent.dataset(HISTORIES),
        times=parent.dataset(TIMES) if TIMES in parent.record.data.sets else None,
        items=parent.transform.vocabulary(events.item)["value"].combine_chunks(),
        time_width=DOUBLES_PER_TIME * len(events.times),
    )
    if rows is None:
        rows = log.sparkSession.range(len(reader.users))
    stored = rows.mapInArrow(
        ship_task(reader), "user bigint, item string, time array<double>, weight float, status int"
    )
    return log.sparkSession.sql(query, log=log, stored=stored)


@dataclass(frozen=True)
class _EventReader:
    """Reads a run's histories on the executors, as one row for each event. `items` has the items' texts in id order."""

    users: bridge.Dataset
    histories: bridge.Dataset
    times: bridge.Dataset | None
    items: pa.Array
    time_width: int

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows = batch.column(0).to_numpy()
            for start in range(0, len(rows), USERS_PER_BATCH):
                yield self._events_of(rows[start : start + USERS_PER_BATCH])

    def _events_of(self, rows: np.ndarray) -> pa.RecordBatch:
        histories = self.histories[rows]
        lengths = np.diff(histories["items_offsets"])
        positions = concatenated_ranges(0, lengths)
        weights = np.ones(len(positions), np.float32)
        if self.times is None:  # Events without a stored time keep their order, and come before all that have one.
            times = np.full((len(positions), self.time_width), -np.inf)
            times[:, 1] = positions
            trained = lengths
        else:
            stored = self.times[rows]
            times = stored["times"]
            trained = stored["trained"]
            weights = stored.get("weights", weights)
        ids = histories["items"]
        is_item = ids >= FIRST_ID
        time_offsets = np.arange(len(positions) + 1, dtype=np.int32) * self.time_width
        columns = {
            "user": np.repeat(self.users[rows]["key"], lengths),
            "item": self.items.take(pa.array(ids - FIRST_ID, mask=~is_item)).cast(pa.string()),
            "time": pa.ListArray.from_arrays(time_offsets, times.ravel()),
            "weight": weights,
            "status": np.where(positions < np.repeat(trained, lengths), TRAINED, HELD_OUT).astype(np.int32),
        }
        return pa.RecordBatch.from_pydict(columns).filter(pa.array(is_item))
