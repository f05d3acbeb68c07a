"""Prepared data from a log of users, items and times.

| set | a row is | keys |
|---|---|---|
| train | runs of one length, each of one user's consecutive events | `items`, padded; `run`, that length |
| valid, test | a user with held-out items that are new to them | `earlier` and `wanted`, both ragged |
| users, histories | a user, by rising key | `key`; and `items`, ragged, of all their events |
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge import Tensor, features
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import FIRST, UNSEEN, is_string

from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config, definitions_of
from .._config.settings import Events
from .._reading.finite import is_number
from .._reading.read import read_table
from .._reading.table import DataSource, Request, Table
from .._store.prepared import data_tables
from .._store.records import Habits, PreparedRecord, SetRecord, Want, write_record
from .._store.run import FEATURES, HISTORIES, USERS, StoredRun

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

MOST_EVENTS = 1_000_000  # of one user
USERS_A_BUCKET = 100_000  # one task packs their runs of one length
RAGGED = Tensor(ragged=True)


def prepare_events(
    spark: SparkSession,
    source: DataSource,
    folder: Folder,
    scratch: str,
    config: Config,
    earlier: StoredRun | None,
    console: Console,
) -> None:
    events = config.data.events
    assert events is not None and config.split.last is not None
    wants: dict[str, Want] = {events.user: "category", events.item: "category"}
    wants |= earlier.record.data.columns if earlier else {}
    habits = earlier.record.data.habits if earlier else Habits()
    request = Request(config.data, scratch, console, tuple(wants), wants | {events.time: "any"}, "text", habits, False)
    table = read_table(spark, source, request)
    log = _checked_log(table, events)
    by_user = _by_user(log, config.split.last).localCheckpoint()
    transform = _fitted(by_user, events, earlier)
    sets = _store_sets(_with_ids(by_user, transform, events), events, folder)
    if not sets["valid"].rows or not sets["test"].rows:
        raise JobError(
            f"with [split] last = {config.split.last}, {sets['valid'].rows:,} users have a new item to validate on, "
            f"and {sets['test'].rows:,} to test on. Give a log with more events for each user, or change last."
        )

    accounted_for = {events.user, events.item, events.time, *config.data.drop}
    left_out = {
        name: "events have only a user, an item and a time" for name in table.names if name not in accounted_for
    }
    if left_out:
        console.note(
            f"only the events' columns are read. To leave out {', '.join(map(repr, left_out))} quietly, drop them."
        )
    console.say(
        f"events: {sets[USERS].rows:,} users and {transform.sizes[events.item] - FIRST:,} items; "
        f"{sets['valid'].rows:,} users to validate on, and {sets['test'].rows:,} to test on"
    )
    transform.save(folder.path(FEATURES), filesystem=folder.fs)
    types = {name: table.arrow_types[name] for name in (events.user, events.item)}
    types |= {name: pa.int64() for name, type in types.items() if _is_fractional(type)}
    record = PreparedRecord(
        classes=None,
        columns={name: "text" if is_string(type) else "category" for name, type in types.items()},
        types={name: None if is_string(type) else str(type) for name, type in types.items()},
        features=definitions_of(transform.features),
        left_out=left_out,
        habits=table.habits,
        sets=sets,
        repeats=bool(events.repeats),
        config=data_tables(config),
        given=config.given,
    )
    write_record(folder, record)


def _checked_log(table: Table, events: Events) -> DataFrame:
    """`user`, as the key that `value_keys` gives it, `item` and `time`. They are computed once."""
    roles = {"user": events.user, "item": events.item, "time": events.time}
    user, item, time = (_checked_column(table, role, name) for role, name in roles.items())
    ids = {"user": user, "item": item}
    fractions = {role: column for role, column in ids.items() if _is_fractional(table.arrow_types[roles[role]])}
    ids |= {role: f"try_cast({column} AS BIGINT)" for role, column in fractions.items()}
    key = f"IF({ids['user']} IS NULL, NULL, xxhash64(CAST({ids['user']} AS STRING)))"
    odd = [
        f"IF({column} = {ids[role]} AND abs({column}) < {2**53}, NULL, {column}) AS odd_{role}"
        for role, column in fractions.items()
    ]
    log = table.frame.selectExpr(f"{key} AS user", f"{ids['item']} AS item", f"{time} AS time", *odd).localCheckpoint()
    for role in fractions:
        for (value,) in log.select(f"odd_{role}").dropna().take(1):
            raise JobError(
                f"the events' {role} {roles[role]!r} of {table.source} holds {value}, which is no exact whole number. "
                "Correct such rows, or cast the column to text."
            )

    by_user = ", ".join(f"count_if({role} IS NULL) AS no_{role}" for role in roles)
    totals = ", ".join(f"sum(no_{role})" for role in roles)
    query = f"SELECT max(events), {totals} FROM (SELECT count(*) AS events, {by_user} FROM {{log}} GROUP BY user)"
    most, *missing = log.sparkSession.sql(query, log=log).collect()[0]
    if most is None:
        raise JobError(f"{table.source} is empty: it has columns, and no rows.")
    for (role, name), rows in zip(roles.items(), missing, strict=True):
        if rows:
            raise JobError(
                f"the events' {role} {name!r} is missing in {rows:,} row(s). Fill it in, or remove those rows."
            )
    if most > MOST_EVENTS:
        raise JobError(f"one user has {most:,} events, and the limit is {MOST_EVENTS:,}. Filter such users out.")
    return log


def _checked_column(table: Table, role: str, name: str) -> str:
    """Its SQL, with null for NaN."""
    column = table.column(name, f"for the events' {role}")
    type = table.arrow_types[name]
    is_time = pa.types.is_date(type) or pa.types.is_timestamp(type)
    if not (is_number(type) or (is_time if role == "time" else is_string(type))) and not table.frame.isEmpty():
        expected = "a number, a date or a timestamp" if role == "time" else "a whole number or text"
        found = table.type_of(name).simpleString()
        raise JobError(f"the events' {role} {name!r} of {table.source} must be {expected}, and is {found}. Cast it.")
    return f"IF(isnan({column}), NULL, {column})" if pa.types.is_floating(type) else column


def _is_fractional(type: pa.DataType) -> bool:
    """As pandas and spreadsheets often hold whole numbers."""
    return is_number(type) and not pa.types.is_integer(type)


def _by_user(log: DataFrame, last: float) -> DataFrame:
    """`user`, their `items` in order, and how many of those each of the two later sets has `held`.

    A hash orders simultaneous events. The items' own order would be a pattern for the model to learn.
    """
    share = f"int(floor(size(items) * {last!r}D + 1e-9))"
    held = f"IF(size(items) > {2 * last}, {last}, 0)" if last >= 1 else share
    event = "struct(time, xxhash64(user, CAST(item AS STRING)), item)"
    query = f"""
        SELECT user, items, {held} AS held FROM (
            SELECT user, sort_array(collect_list({event})).item AS items FROM {{log}} GROUP BY user
        )
    """
    return log.sparkSession.sql(query, log=log)


def _fitted(by_user: DataFrame, events: Events, earlier: StoredRun | None) -> features.Transform:
    training = by_user.selectExpr("explode(slice(items, 1, size(items) - 2 * held)) AS item")
    counted = training.selectExpr("item", "slice(array(item), 1, 0)").toDF(events.item, events.history)
    if earlier is not None:
        return earlier.transform.extend(counted)
    history = features.Vocabulary(shared=events.item, sequence=True, length=events.length)
    return features.fit(counted, {events.item: features.Vocabulary(), events.history: history})


def _with_ids(by_user: DataFrame, transform: features.Transform, events: Events) -> DataFrame:
    """`items` as ids. Each that training never saw gets a negative one, from its hash."""
    of_any_length = features.Vocabulary("raw", sequence=True)
    whole = features.Transform({"ids": of_any_length}, frozenset(["ids"]), {"ids": transform._fitted[events.item]})
    encoded = whole.apply(by_user.withColumnRenamed("items", "raw"), keep=["user", "held", "raw"])
    items = f"zip_with(ids, raw, (id, item) -> IF(id = {UNSEEN}, -1 - pmod(hash(item), {2**31 - 1}), id))"
    return encoded.selectExpr("user", "held", f"{items} AS items").localCheckpoint()


def _store_sets(by_user: DataFrame, events: Events, folder: Folder) -> dict[str, SetRecord]:
    by_key = by_user.orderBy("user")
    of_users = {"earlier": RAGGED, "wanted": RAGGED}
    contents = {
        "train": (
            _packed(by_user, events.length + 1),
            {"items": Tensor(shape=(events.length + 1,), pad=0), "run": Tensor()},
        ),
        "valid": (_held_out(by_key, sets_from_end=2), of_users),
        "test": (_held_out(by_key, sets_from_end=1), of_users),
        USERS: (by_key, {"key": Tensor("user")}),
        HISTORIES: (by_key.selectExpr(f"{_known('items')} AS items"), {"items": RAGGED}),
    }
    sets = {}
    for name, (frame, spec) in contents.items():
        dataset = bridge.materialize(frame, folder.path(name), spec, filesystem=folder.fs)
        sets[name] = SetRecord(len(dataset), None, dataset.digest)
    return sets


def _known(items: str) -> str:
    return f"filter({items}, id -> id > 0)"


def _held_out(by_user: DataFrame, sets_from_end: int) -> DataFrame:
    before = f"size(items) - {sets_from_end} * held"
    parts = by_user.selectExpr(f"slice(items, 1, {before}) AS earlier", f"slice(items, {before} + 1, held) AS later")
    lists = parts.selectExpr(f"{_known('earlier')} AS earlier", "array_except(later, earlier) AS wanted")
    return lists.where("size(wanted) > 0")


def _packed(by_user: DataFrame, width: int) -> DataFrame:
    """A history is cut into runs from its end. Most are short, so those of one length share rows."""
    buckets = 1 + by_user.count() // USERS_A_BUCKET
    query = f"""
        WITH trained AS (SELECT user, items, size(items) - 2 * held AS n FROM {{users}}),
        runs AS (
            SELECT user, posexplode(transform(
                sequence(n, 1, -{width}), stop -> slice(items, greatest(stop - {width}, 0) + 1, least(stop, {width}))
            )) AS (number, items)
            FROM trained
        ),
        lots AS (
            SELECT items, size(items) AS run, xxhash64(user, number) AS lot, pmod(user, {buckets}) AS bucket FROM runs
        ),
        places AS (
            SELECT *, (row_number() OVER (PARTITION BY run, bucket ORDER BY lot) - 1) DIV ({width} DIV run) AS place
            FROM lots
        )
        SELECT flatten(sort_array(collect_list(struct(lot, items))).items) AS items, run
        FROM places GROUP BY run, bucket, place ORDER BY xxhash64(run, bucket, place), run, bucket, place
    """
    return by_user.sparkSession.sql(query, users=by_user)
