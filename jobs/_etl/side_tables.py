"""Read the tables of items and of users that go with an event log, fit their features, and store them encoded.

Each becomes a dataset with one row for each id, sorted by the id's `key`. Training looks an event's rows up there, so
no table is copied for each event.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._arrow.schema import is_list
from tensorspan.bridge._base.ship import executor_errors
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.features import Transform, Vocabulary
from tensorspan.bridge.internal import Feature, columns_of, fit_chunks

from .._artifacts.records import ReadType, Recipe, SetRecord
from .._artifacts.run import StoredRun
from .._assembly.event_rows import side_keys
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._config.settings import Split
from .._io.read import read_table
from .._io.table import ReadRequest, Table
from .choose_features import candidates_of, choose_features, useless_columns
from .event_log import id_sql, key_sql
from .ingest import ingest
from .pieces import engine_for, folder_for_pieces
from .profile import profile
from .recipe import feature_column_types, new_recipe
from .sets import DataSplits, TrainingChunks
from .split import TRAIN, Splitter
from .splitting import rank
from .stored_rows import frame_of
from .summary import print_columns

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


class Side(NamedTuple):
    """Which side table this is: its key in [data], its dataset's name, its id's column, and how that is read."""

    key: str
    set_name: str
    id_column: str
    id_type: ReadType


class StoredSide(NamedTuple):
    """A side table's features. In a warm start, `recipe` is the parent's. `keys` has the `key` of every row."""

    transform: Transform
    recipe: Recipe
    record: SetRecord
    keys: DataFrame


def new_side(
    spark: SparkSession, side: Side, config: Config, folder: Folder, scratch: str, console: Console
) -> StoredSide:
    """Infer and fit the features of the table that the config names."""
    wants = feature_column_types(config.features) | {side.id_column: side.id_type}
    request = ReadRequest(config.data, scratch, console, (side.id_column,), wants, needs_order=False)
    table = read_table(spark, getattr(config.data, side.key), request)
    config = _config_of_table(table, side, config)
    candidates, left_out = candidates_of(table, config)
    columns = list(dict.fromkeys([*columns_of(config.features), *candidates]))
    if not columns:
        raise JobError(f"{table.source} has no column to learn from, besides {side.id_column!r}. Leave {side.key} out.")
    table = _with_one_row_for_each_id(table, side, columns)
    with folder_for_pieces(spark, folder, scratch) as spill_folder:
        ingested, _ = ingest(table, config.features, Splitter(TRAIN), config, spill_folder, console, None, candidates)
        rank(ingested, columns, spark, hashes_weight=False)
        sets = DataSplits(engine_for(spark, [ingested.table]), [ingested])
        profiles = profile(sets, candidates, ingested.counted_rows)
        left_out |= useless_columns(table, profiles, config)
        useful = {name: own for name, own in profiles.items() if name not in left_out}
        features = _with_summed_lists(choose_features(table, useful, left_out, config), table, config)
        transform = fit_chunks(spark, TrainingChunks(sets, table.fields), features)
    recipe = new_recipe(table, features, left_out, {}, config)
    print_columns(f"columns of the {side.key}", recipe, transform, console)
    return _store(_encoded(table, side, transform), side, transform, recipe, folder)


def inherited_side(
    spark: SparkSession,
    side: Side,
    columns: Sequence[str],
    parent: StoredRun,
    config: Config,
    folder: Folder,
    scratch: str,
    console: Console,
) -> StoredSide:
    """Keep the parent's rows. The rows of the table that the config names, if any, add to them or replace them."""
    transform = parent.transform._of_columns(columns)
    dataset = parent.dataset(side.set_name)
    keys = [key for key in ("key", "id", *side_keys(transform)) if key in dataset.schema]
    rows = frame_of(spark, dataset, keys)
    source = getattr(config.data, side.key)
    recipe = parent.record.data
    if source is not None:
        wants = {name: recipe.columns[name] for name in columns} | {side.id_column: side.id_type}
        request = ReadRequest(config.data, scratch, console, tuple(wants), wants, "text", recipe.habits, False)
        table = _with_one_row_for_each_id(read_table(spark, source, request), side, columns)
        transform = transform.extend(_named(table, columns))
        new = _encoded(table, side, transform).select(*rows.columns)
        rows = new.unionByName(rows.join(new.select("key"), "key", "left_anti"))
    return _store(rows, side, transform, recipe, folder)


def _with_summed_lists(features: dict[str, Feature], table: Table, config: Config) -> dict[str, Feature]:
    """Pool inferred lists by their sum. The number of an item's genres or tags matters, and a mean would lose it."""
    summed = dict(features)
    for name, feature in features.items():
        if (
            name not in config.features
            and isinstance(feature, Vocabulary)
            and is_list(table.arrow_types[feature.column or name])
        ):
            summed[name] = dataclasses.replace(feature, combiner="sum")
    return summed


def _config_of_table(table: Table, side: Side, config: Config) -> Config:
    """Return the config of a job on this table alone, without a label, and with the features that read its columns."""
    columns = set(table.names) - {side.id_column}
    features: dict[str, Feature] = {
        name: feature
        for name, feature in config.features.items()
        if columns.issuperset(columns_of(config.features, [name]))
    }
    data = dataclasses.replace(config.data, events=None, weight=None, drop=(side.id_column, *config.data.drop))
    return dataclasses.replace(config, data=data, split=Split(), features=features)


def _with_one_row_for_each_id(table: Table, side: Side, columns: Sequence[str]) -> Table:
    """Drop rows that repeat an id and its `columns`. Raises `JobError` for a missing id, or one with two rows."""
    from pyspark.sql import functions as F

    id = id_sql(table, side.key.removesuffix("s"), side.id_column)
    compared = [table.column(name, f"for the features of the {side.key}") for name in (side.id_column, *columns)]
    frame = table.frame.dropDuplicates(compared)
    counts = frame.selectExpr(f"{id} AS id").groupBy("id").count()
    with executor_errors():
        wrong = counts.where(F.col("id").isNull() | (F.col("count") > 1)).orderBy("id").take(1)
    for value, count in wrong:
        if value is None:
            raise JobError(
                f"{side.id_column!r} is missing or not a whole number in {count:,} row(s) of {table.source}. "
                "Correct it, or remove those rows."
            )
        raise JobError(f"{table.source} has {count} different rows for the {side.id_column} {value!r}. Keep one.")
    return dataclasses.replace(table, frame=frame)


def _named(table: Table, columns: Sequence[str], **extra: str) -> DataFrame:
    """Select the columns under their own names, after the SQL expressions in `extra`."""
    expressions = [*extra.values(), *(table.column(name, "for a feature") for name in columns)]
    return table.frame.selectExpr(*expressions).toDF(*extra, *columns)


def _encoded(table: Table, side: Side, transform: Transform) -> DataFrame:
    """Return each row's `key`, its `id` as text, and its features under the keys of the dataset."""
    id = f"CAST({id_sql(table, side.key.removesuffix('s'), side.id_column)} AS STRING)"
    encoded = transform.apply(_named(table, transform.columns, **{side.id_column: id}), keep=[side.id_column])
    return encoded.toDF("id", *side_keys(transform)).selectExpr(f"{key_sql('id')} AS key", "*")


def _store(rows: DataFrame, side: Side, transform: Transform, recipe: Recipe, folder: Folder) -> StoredSide:
    rows = rows.localCheckpoint()
    spec = {key: transform.spec[output] for key, output in side_keys(transform).items()} | {"key": bridge.Tensor()}
    if side.key == "items":  # Items without events are recommended too, so their ids are needed. Users' never are.
        spec["id"] = bridge.Tensor(dtype=str)
    dataset = bridge.materialize(rows.orderBy("key"), folder.path(side.set_name), spec, filesystem=folder.fs)
    return StoredSide(transform, recipe, SetRecord(len(dataset), None, dataset.digest), rows.select("key"))
