"""Run the ETL on an event log of users, items and times."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from tensorspan.bridge import features
from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._base.ship import executor_errors
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.histories import digest_of_sets
from .._artifacts.prepared import data_tables
from .._artifacts.records import CsvOptions, PreparedRecord, ReadType, SetRecord, write_record
from .._artifacts.run import FEATURES, USERS, StoredRun
from .._assembly.targets.next_items import events_of
from .._base.console import Console
from .._config.config import Config, definitions_of
from .._config.settings import Events
from .._io.read import read_table
from .._io.table import DataSource, ReadRequest, Table
from .event_log import checked_log, is_fractional
from .event_sets import store_event_sets
from .event_sides import store_sides
from .event_split import SplitHistories, split_histories, too_few_users_error

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def prepare_events(
    spark: SparkSession,
    source: DataSource,
    folder: Folder,
    scratch: str,
    config: Config,
    parent: StoredRun | None,
    console: Console,
) -> None:
    """Write the datasets that `event_sets.py` describes. In a warm start, they include the `parent` run's events."""
    events = config.data.events
    last = config.split.last
    assert events is not None and last is not None
    table = read_table(spark, source, _request(config, events, parent, scratch, console))
    log = checked_log(table, events, config.data.weight)
    types = {name: _id_type(table, name, parent) for name in (events.user, events.item)}
    read_types: dict[str, ReadType] = {name: "text" if type is None else "category" for name, type in types.items()}
    sides = store_sides(log, read_types, config, parent, folder, scratch, console)
    with executor_errors():
        histories = split_histories(log, events, last, parent)
    transform, trained_ids = _fit_vocabulary(histories.by_user, events, parent)
    sets = store_event_sets(histories, transform, trained_ids, config, bool(sides.user_columns), folder) | sides.sets
    transform = functools.reduce(features.Transform._joined, sides.transforms, transform)
    if not sets["valid"].rows or not sets["test"].rows:
        advice = "The other held-out items are ones that their users have had. Set repeats = true in [data] events."
        raise too_few_users_error(last, sets["valid"].rows, sets["test"].rows, advice)

    left_out = _left_out_columns(table, config, console)
    _print_summary(histories, sets, transform.sizes[events.item] - FIRST_ID, console)
    transform.save(folder.path(FEATURES), filesystem=folder.fs)
    record = PreparedRecord(
        classes=None,
        columns=sides.columns | read_types,
        types=sides.types | types,
        features=definitions_of(transform.features),
        left_out=sides.left_out | left_out,
        habits=sides.with_own_habits(table.habits),
        item_columns=sides.item_columns,
        user_columns=sides.user_columns,
        trained_ids=trained_ids,
        sets=sets,
        repeats=histories.repeats,
        parent_histories=digest_of_sets(parent.record.data) if parent else None,
        retests_parent=histories.retests_parent,
        replay_share=histories.replay.share if histories.replay else None,
        config=data_tables(config),
        given=config.given,
    )
    write_record(folder, record)


def _left_out_columns(table: Table, config: Config, console: Console) -> dict[str, str]:
    """Return the reason for each column that the job doesn't read, and tell the user of them."""
    events = events_of(config)
    accounted_for = {events.user, events.item, *events.times, config.data.weight, *config.data.drop}
    left_out = {
        name: "an event has only a user, an item, a time and a weight"
        for name in table.names
        if name not in accounted_for
    }
    if left_out:
        console.note(
            f"only the events' columns are read. To leave out {', '.join(map(repr, left_out))} quietly, drop them."
        )
    return left_out


def _print_summary(histories: SplitHistories, sets: Mapping[str, SetRecord], items: int, console: Console) -> None:
    console.say(
        f"events: {sets[USERS].rows:,} users and {items:,} items; "
        f"{sets['valid'].rows:,} users to validate on, and {sets['test'].rows:,} to test on; "
        f"a user's earlier items {'may come again' if histories.repeats else 'are left out of their lists'}"
    )
    if histories.replay:
        console.say(f"training on the new events, and on the histories of {histories.replay.share:.1%} of the users")


def _request(config: Config, events: Events, parent: StoredRun | None, scratch: str, console: Console) -> ReadRequest:
    ids: dict[str, ReadType] = {events.user: "category", events.item: "category"}
    habits = CsvOptions()
    if parent is not None:
        ids = {name: parent.record.data.columns[name] for name in ids}
        habits = parent.record.data.habits
    times: dict[str, ReadType] = dict.fromkeys(events.times, "any")
    wants = ids | times
    if config.data.weight:
        wants[config.data.weight] = "number"
    return ReadRequest(
        config.data,
        scratch,
        console,
        tuple(ids),
        wants,
        "text",
        habits,
        needs_order=False,
        decides_types=parent is None,
    )


def _id_type(table: Table, name: str, parent: StoredRun | None) -> str | None:
    """Return the type that holds this log's ids and the earlier run's, or None for text."""
    type = table.arrow_types[name]
    if is_string(type):
        return None
    log_type = str(pa.int64() if is_fractional(type) else type)
    parent_type = log_type if parent is None else parent.record.data.types[name]
    return parent_type if parent_type in (None, log_type) else str(pa.int64())


def _fit_vocabulary(by_user: DataFrame, events: Events, parent: StoredRun | None) -> tuple[features.Transform, int]:
    """Fit the item vocabulary. Return the transform, and the first id of the items that only held-out events have."""

    def items_of(lists: str) -> DataFrame:
        items = by_user.selectExpr(f"explode({lists}) AS item")
        return items.selectExpr("item", "slice(array(item), 1, 0)").toDF(events.item, events.history)

    training = items_of("slice(items, 1, valid_start)")
    if parent is None:
        history = features.Vocabulary(shared=events.item, sequence=True, length=events.length, known_only=True)
        transform = features.fit(training, {events.item: features.Vocabulary(), events.history: history})
    else:
        transform = parent.transform._of_columns(training.columns).extend(training)
    held_out = items_of("slice(items, valid_start + 1, size(items))")
    return transform.extend(held_out), transform.sizes[events.item]
