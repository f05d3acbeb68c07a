"""Store users' histories as datasets. A run is a sequence of one user's consecutive events.

| set | a row is | keys |
|---|---|---|
| train | several runs of one length, packed together | `items`, padded; `run`, that length |
| refit | the same, with the held-out events too | the same |
| valid, test | a user with held-out items to predict | `earlier` and `wanted`, both ragged |
| users | a user, in ascending order of keys | `key` |
| histories | the same user | `items`, ragged, of all their events |
| times | the same user | `times`, ragged, of those events; `trained`, how many are not held out |

If a user has simultaneous events, train and refit also have `tied`: 1 for an event at the time of the one before it.
If events have weights, those two and times have `weights`. With a table of users, they have `users`, each event's user
by key, and valid and test have `user`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorspan import bridge
from tensorspan.bridge import Tensor, features
from tensorspan.bridge._base.storage import Folder

from .._artifacts.histories import TIMES
from .._artifacts.records import SetRecord
from .._artifacts.refit import REFIT
from .._artifacts.run import HISTORIES, USERS
from .._config.config import Config
from .._config.settings import Events
from .event_split import SplitHistories

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

USERS_PER_BUCKET = 100_000  # One task packs all runs of one length for a bucket of users.
RAGGED = Tensor(ragged=True)


def store_event_sets(
    histories: SplitHistories,
    transform: features.Transform,
    trained_ids: int,
    config: Config,
    has_users: bool,
    folder: Folder,
) -> dict[str, SetRecord]:
    """Write all the datasets. Items with an id of `trained_ids` or more occur only in held-out events."""
    events = config.data.events
    assert events is not None
    by_user = _with_ids(histories.by_user, transform, events)
    all_users = by_user
    if histories.replay:
        resting = histories.replay.resting.selectExpr("*", "size(items) AS valid_start")
        all_users = by_user.select(*resting.columns).unionByName(resting).orderBy("user").localCheckpoint()
    width = events.length + 1
    buckets = 1 + histories.users // USERS_PER_BUCKET
    run_spec = {"items": Tensor(shape=(width,), pad=0), "run": Tensor()}
    if histories.has_baskets:
        run_spec["tied"] = Tensor(shape=(width,), pad=0)
    held_out_spec = {"earlier": RAGGED, "wanted": RAGGED}
    times_spec = {"times": RAGGED, "trained": Tensor("valid_start")}
    if config.data.weight:
        run_spec["weights"] = Tensor(shape=(width,), pad=0)
        times_spec["weights"] = RAGGED
    if has_users:
        run_spec["users"] = Tensor(shape=(width,), pad=0)
        held_out_spec["user"] = Tensor()
    contents = {
        "train": (_packed(by_user, "valid_start", width, buckets), run_spec),
        "valid": (_held_out(by_user, "valid_start", "test_start", trained_ids, histories.repeats), held_out_spec),
        "test": (_held_out(by_user, "test_start", "size(items)", trained_ids, histories.repeats), held_out_spec),
        REFIT: (_packed(by_user, "size(items)", width, buckets), run_spec),
        USERS: (all_users, {"key": Tensor("user")}),
        HISTORIES: (all_users, {"items": RAGGED}),
        TIMES: (all_users, times_spec),
    }
    sets = {}
    for name, (frame, spec) in contents.items():
        dataset = bridge.materialize(frame, folder.path(name), spec, filesystem=folder.fs)
        sets[name] = SetRecord(len(dataset), None, dataset.digest)
    return sets


def _with_ids(by_user: DataFrame, transform: features.Transform, events: Events) -> DataFrame:
    """Replace the values in the column `items` with their vocabulary ids, and sort the users by key."""
    any_length = features.Vocabulary("raw", sequence=True)
    fitted = {"items": transform._fitted[events.item]}
    untruncated = features.Transform({"items": any_length}, frozenset(["items"]), fitted)
    kept = ["user", "starts", "times", "weights", "train_start", "valid_start", "test_start"]
    by_key = by_user.withColumnRenamed("items", "raw").orderBy("user")
    return untruncated.apply(by_key, keep=kept).localCheckpoint()


def _held_out(by_user: DataFrame, start: str, stop: str, trained_ids: int, repeats: bool) -> DataFrame:
    """Return each user's items before the index `start` as `earlier`, and those from there to `stop` as `wanted`.

    `start` and `stop` are SQL. Users with nothing to predict are left out.
    """
    parts = by_user.selectExpr(
        "user", f"slice(items, 1, {start}) AS earlier", f"slice(items, {start} + 1, {stop} - {start}) AS later"
    )
    wanted = "array_distinct(later)" if repeats else "array_except(later, earlier)"
    lists = parts.selectExpr("user", f"filter(earlier, id -> id < {trained_ids}) AS earlier", f"{wanted} AS wanted")
    return lists.where("size(wanted) > 0")


def _packed(by_user: DataFrame, count: str, width: int, buckets: int) -> DataFrame:
    """Cut each user's first `count` events into runs of at most `width`, starting from the last event.

    Runs that end before `train_start` are left out. Most runs are short, so those of equal length are packed into rows.
    """
    query = f"""
        WITH stops AS (
            SELECT user, posexplode(transform(
                sequence({count}, train_start + 1, -{width}),
                stop -> transform(
                    sequence(greatest(stop - {width}, 0), stop - 1),
                    place -> struct(
                        items[place] AS item, tinyint(starts[place] < place) AS tied, weights[place] AS weight, user
                    )
                )
            )) AS (number, events)
            FROM {{users}} WHERE {count} > train_start
        ),
        runs AS (
            SELECT events, size(events) AS run, xxhash64(user, number) AS draw, pmod(user, {buckets}) AS bucket
            FROM stops
        ),
        places AS (
            SELECT *, (row_number() OVER (PARTITION BY run, bucket ORDER BY draw) - 1) DIV ({width} DIV run) AS place
            FROM runs
        ),
        packed AS (
            SELECT flatten(sort_array(collect_list(struct(draw, events))).events) AS events, run, bucket, place
            FROM places GROUP BY run, bucket, place
        )
        SELECT events.item AS items, events.tied AS tied, events.weight AS weights, events.user AS users, run
        FROM packed ORDER BY xxhash64(run, bucket, place), run, bucket, place
    """
    return by_user.sparkSession.sql(query, users=by_user)
