"""Store an event log's side tables, and check them against the log, the config and each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.features import Transform

from .._artifacts.histories import ITEM_FEATURES, USER_FEATURES
from .._artifacts.records import CsvOptions, ReadType, Recipe, SetRecord
from .._artifacts.run import StoredRun
from .._assembly.targets.next_items import events_of
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .event_log import key_sql
from .side_tables import Side, inherited_side, new_side

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass
class Sides:
    """What the side tables add to the prepared data. `recipes` are their own, or in a warm start the parent's."""

    item_columns: list[str] = field(default_factory=list)
    user_columns: list[str] = field(default_factory=list)
    transforms: list[Transform] = field(default_factory=list)
    recipes: list[Recipe] = field(default_factory=list)
    sets: dict[str, SetRecord] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, ReadType]:
        return {name: type for recipe in self.recipes for name, type in recipe.columns.items()}

    @property
    def types(self) -> dict[str, str | None]:
        return {name: type for recipe in self.recipes for name, type in recipe.types.items()}

    @property
    def left_out(self) -> dict[str, str]:
        return {name: reason for recipe in self.recipes for name, reason in recipe.left_out.items()}

    def with_own_habits(self, habits: CsvOptions) -> CsvOptions:
        """Add how the side tables' columns were written to the log's options."""
        every = [*(recipe.habits for recipe in self.recipes), habits]
        marks = {name: mark for own in every for name, mark in own.decimal_marks.items()}
        numbered = list(dict.fromkeys(name for own in every for name in own.numbered_categories))
        return dataclasses.replace(habits, decimal_marks=marks, numbered_categories=numbered)


def store_sides(
    log: DataFrame,
    id_types: Mapping[str, ReadType],
    config: Config,
    parent: StoredRun | None,
    folder: Folder,
    scratch: str,
    console: Console,
) -> Sides:
    spark = log.sparkSession
    events = events_of(config)
    sides = Sides()
    taken = {events.user, events.item, events.history}
    items = Side("items", ITEM_FEATURES, events.item, id_types[events.item])
    users = Side("users", USER_FEATURES, events.user, id_types[events.user])
    for side, columns, key in ((items, sides.item_columns, key_sql("item")), (users, sides.user_columns, "user")):
        inherited = []
        if parent:
            inherited = parent.record.data.item_columns if side is items else parent.record.data.user_columns
        if parent and inherited:
            stored = inherited_side(spark, side, inherited, parent, config, folder, scratch, console)
        elif getattr(config.data, side.key) is None:
            continue
        elif parent:
            raise JobError(f"{parent.folder.shown} has no table of {side.key}, so a run from it can't. Train anew.")
        else:
            stored = new_side(spark, side, config, folder, scratch, console)
        _take_names(stored.transform, taken, side)
        _report_events_without_rows(log.selectExpr(f"{key} AS key"), stored.keys, side, parent is None, console)
        columns += stored.transform.columns
        sides.transforms.append(stored.transform)
        sides.recipes.append(stored.recipe)
        sides.sets[side.set_name] = stored.record
    for name in config.features.keys() - {name for transform in sides.transforms for name in transform.features}:
        raise JobError(
            f"[features] {name} can't apply to events, as neither [data] items nor users has the columns that it reads."
        )
    return sides


def _take_names(transform: Transform, taken: set[str], side: Side) -> None:
    """Add the names of a table's columns and features to `taken`. A run has one name space for all of them."""
    names = {*transform.columns, *transform.spec}
    for name in sorted(names & taken):
        raise JobError(f"{name!r} of the {side.key} is a name in the events or the other table too. Rename or drop it.")
    taken |= names


def _report_events_without_rows(
    events: DataFrame, rows: DataFrame, side: Side, must_match: bool, console: Console
) -> None:
    """Say how many events have no row in the table. If a first log has no other events, its ids must be wrong."""
    joined = events.join(rows.selectExpr("key", "true AS has_row"), "key", "left")
    total, matched = joined.selectExpr("count(*)", "count(has_row)").collect()[0]
    if must_match and not matched:
        raise JobError(f"no event's {side.id_column!r} has a row among the {side.key}. Check how both spell their ids.")
    if matched < total:
        console.note(
            f"{total - matched:,} of {total:,} events have no row among the {side.key}, and get missing features."
        )
