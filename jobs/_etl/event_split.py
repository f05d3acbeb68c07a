"""Sort each user's events by time, and hold out the last ones.

A basket is all events of one user at one time. They have no order among themselves, so a split never divides a basket.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._artifacts.run import StoredRun
from .._base.errors import JobError
from .._config.settings import Events
from .parent_events import HELD_OUT, NEW, TRAINED, with_parents_events
from .replay import Replay, choose_replay

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MIN_REPEAT_SHARE = 0.2  # `repeats` defaults to true if at least this share of events repeat a user's earlier item.


class SplitHistories(NamedTuple):
    """The users' sorted and split events. `by_user` has one row for each `user`.

    The arrays `items`, `times` and `weights` are sorted by time, and `starts` has the index at which each event's
    basket begins. The validation events begin at the index `valid_start`, and the test events at `test_start`.
    Training may skip the events before `train_start`. With a `replay`, its resting users are not in `by_user`.
    """

    by_user: DataFrame
    users: int
    has_baskets: bool
    repeats: bool
    retests_parent: bool
    replay: Replay | None
    checkpoint: DataFrame  # `by_user` reads this, and Spark Connect drops it when no object refers to it.


def split_histories(log: DataFrame, events: Events, last: float, parent: StoredRun | None) -> SplitHistories:
    """Sort and split each user's events, holding out only events that the `parent` run has not trained on.

    Raises `JobError` if the validation set or the test set would be empty.
    """
    for learned, replay, ordered in _attempts(log, events, parent):
        by_user = _with_cuts(ordered, last, learned, replay.is_replayed if replay else "true")
        totals = by_user.selectExpr(
            "count_if(valid_start < test_start) AS valid",
            "count_if(test_start < size(items)) AS test",
            "sum(size(items)) AS events",
            "sum(size(array_distinct(items))) AS pairs",
            "sum(size(array_distinct(starts))) AS baskets",
            "count(*) AS users",
        ).collect()[0]
        if totals.valid and totals.test:
            repeats = events.repeats
            if repeats is None:
                repeats = (totals.events - totals.pairs) / totals.events >= MIN_REPEAT_SHARE
            return SplitHistories(
                by_user,
                users=totals.users,
                has_baskets=totals.baskets < totals.events,
                repeats=repeats,
                retests_parent=parent is not None and learned == "trained",
                replay=replay,
                checkpoint=ordered,
            )

    advice = "Give a log with more events for each user, or change last."
    if parent is not None:
        advice = f"Only events that {parent.folder.shown} has not learned can be held out. Give more of those."
    elif totals.baskets < totals.events:
        advice = (
            "A user's events with equal times have no order, and stay in one set. If another column orders them, name "
            'both in [data] events, as in time = ["day", "position"].'
        )
    raise too_few_users_error(last, totals.valid, totals.test, advice)


def too_few_users_error(last: float, valid: int, test: int, advice: str) -> JobError:
    return JobError(
        f"with [split] last = {last}, {valid:,} users have a new item to validate on, and {test:,} to test on. {advice}"
    )


def _attempts(
    log: DataFrame, events: Events, parent: StoredRun | None
) -> Iterator[tuple[str, Replay | None, DataFrame]]:
    """Yield the ways to split the log, best first. The caller takes the first that leaves events to hold out.

    Each has the name of the column with the first index that may be held out, the replay if only some users are
    trained on, and those users' sorted events.
    """
    if parent is None:
        distinct = log.repartition("user").groupBy("user", "item", "time").max("weight").toDF(*log.columns)
        yield "trained", None, _ordered(distinct.selectExpr("*", f"{NEW} AS status"))
        return
    if replay := choose_replay(log, parent):
        yield "known", replay, _ordered(with_parents_events(log, parent, events, replay.active_rows))
    ordered = _ordered(with_parents_events(log, parent, events, rows=None))
    if parent.record.refit_steps is not None and not replay:
        yield "known", None, ordered
    # With too few new events, the parent's held-out events are held out again. Training then starts from the parent's
    # weights before its refit.
    yield "trained", None, ordered


def _ordered(events: DataFrame) -> DataFrame:
    """Collect each user's events into arrays that are sorted by time, in a checkpointed DataFrame.

    `first_end`, `trained` and `known` are the indices after the first basket, after the last basket that the parent
    trained on, and after the last one that the parent had at all. `first_new` is the index of the first basket with an
    event that the parent lacks. Within a basket, events are sorted by a hash of the user and the item, so that the
    model finds no pattern to learn.
    """
    query = f"""
        WITH placed AS (
            SELECT *, rank() OVER by_time - 1 AS start, int(count(*) OVER by_time) AS stop
            FROM {{events}} WINDOW by_time AS (PARTITION BY user ORDER BY time)
        ),
        collected AS (
            SELECT user,
                sort_array(collect_list(
                    struct(start, xxhash64(user, CAST(item AS STRING)), item, time, weight)
                )) AS events,
                min(stop) AS first_end,
                max(IF(status = {TRAINED}, stop, 0)) AS trained,
                max(IF(status >= {HELD_OUT}, stop, 0)) AS known,
                min(IF(status = {NEW}, start, NULL)) AS first_new
            FROM placed GROUP BY user
        )
        SELECT user, events.item AS items, events.start AS starts, flatten(events.time) AS times,
            events.weight AS weights, first_end, trained, known, first_new
        FROM collected
    """
    return events.sparkSession.sql(query, events=events).localCheckpoint()


def _with_cuts(ordered: DataFrame, last: float, learned: str, is_replayed: str) -> DataFrame:
    """Add `train_start`, `valid_start` and `test_start`. No event before the index in the column `learned` is held out.

    If a user then has only enough events for one set, as is common after one more day of data, a hash chooses whether
    they go to training, validation or test.
    """
    share = f"greatest(int(floor((size(items) - {learned}) * {last!r}D + 1e-9)), least({learned}, 1))"
    query = f"""
        WITH counted AS (
            SELECT *, size(items) AS n, {last if last >= 1 else share} AS held,
                greatest(first_end, {learned}) AS earliest
            FROM {{ordered}}
        ),
        tested AS (SELECT *, IF(held > 0 AND n > 2 * held, get(starts, n - held), NULL) AS test FROM counted),
        validated AS (
            SELECT *, get(starts, test - held) AS valid, pmod(xxhash64(user, n), 3) AS draw FROM tested
        )
        SELECT user, items, starts, times, weights, IF({is_replayed}, 0, coalesce(first_new, n)) AS train_start,
            CASE WHEN test IS NULL THEN n WHEN valid >= earliest THEN valid
                WHEN draw > 0 THEN greatest(test, earliest) ELSE n END AS valid_start,
            CASE WHEN test IS NULL THEN n WHEN valid >= earliest THEN test
                WHEN draw = 2 THEN greatest(test, earliest) ELSE n END AS test_start
        FROM validated
    """
    return ordered.sparkSession.sql(query, ordered=ordered)
