"""The Spark half of a job: read, infer, split, fit and store."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame, SparkSession

from tensorspan import bridge
from tensorspan.bridge._base.errors import PaddingWarning
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import columns_of

from .._assembly.inputs import Inputs, check_suited
from .._base.console import Console
from .._config.config import Config
from .._reading.read import read_table
from .._reading.table import DataSource, Request
from .._store.records import Habits, PreparedRecord, Recipe, SetRecord, Want, write_record
from .._store.run import FEATURES, StoredRun
from .labels import check_target, target_dtypes, target_wants
from .recipe import choose_recipe, feature_wants, inherit_recipe
from .sets import RowSet, assign_rows, persisted_sets
from .split import ORDER
from .summary import print_summary


def run_etl(
    spark: SparkSession,
    source: DataSource,
    folder: Folder,
    scratch: str,
    config: Config,
    earlier: StoredRun | None,
    console: Console,
) -> None:
    request = _request(config, earlier, scratch, console)
    table = read_table(spark, source, request)
    if earlier is None:
        recipe, features = choose_recipe(table, config, console)
    else:
        recipe, features = inherit_recipe(table, config, earlier, console)
    check_suited(config.model, features)

    columns = columns_of(features)
    frames = [assign_rows(table, recipe.classes, columns, config)]
    frames += _given_sets(spark, request, recipe, columns, config)
    with persisted_sets(frames, config, has_classes=recipe.classes is not None) as sets:
        training_rows = _with_names(sets["train"].frame, columns, {})
        if earlier is None:
            transform = bridge.features.fit(training_rows, features)
        else:
            transform = earlier.transform.extend(training_rows)
        print_summary(recipe, transform, sets, config.data.label, console)
        stored = {name: _store(rows, columns, transform, config, folder.child(name)) for name, rows in sets.items()}

    transform.save(folder.path(FEATURES), filesystem=folder.fs)
    decisions = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Recipe)}
    write_record(folder, PreparedRecord(**decisions, sets=stored, config=config.given))


def _request(config: Config, earlier: StoredRun | None, scratch: str, console: Console) -> Request:
    of_features = feature_wants(config.features) if earlier is None else earlier.record.data.columns
    of_target = target_wants(config)
    # These are typed even if they are dropped.
    of_keys: dict[str, Want] = {name: "any" for name in (config.split.by, config.split.time, config.data.group) if name}
    wants = of_keys | of_features | of_target
    request = Request(config.data, scratch, console, tuple(of_target), wants)
    return request if earlier is None else dataclasses.replace(request, others="text", habits=earlier.habits)


def _given_sets(
    spark: SparkSession, request: Request, recipe: Recipe, columns: Sequence[str], config: Config
) -> list[DataFrame]:
    """The validation and test rows that come from data of their own, read as the training rows were."""
    of_group: dict[str, Want] = {config.data.group: "any"} if config.data.group else {}
    wants = of_group | recipe.columns | target_wants(config)
    request = dataclasses.replace(request, wants=wants, others="text", habits=recipe.habits or Habits())
    frames = []
    for name, source in (("valid", config.data.valid), ("test", config.data.test)):
        if source is not None:
            table = read_table(spark, source, request)
            classes = check_target(table, config, request.console, recipe.classes)
            frames.append(assign_rows(table, classes, columns, config, whole_set=name))
    return frames


def _store(rows: RowSet, columns: Sequence[str], transform: Transform, config: Config, folder: Folder) -> SetRecord:
    dtypes = target_dtypes(config)
    longest = max([*columns, *transform.spec], key=len)
    aliases = {key: f"{longest}_{key}" for key in dtypes}  # which clash with no column and no feature
    spec = Inputs(transform).spec()
    spec |= {key: bridge.Tensor(aliases[key], dtype=dtype) for key, dtype in dtypes.items()}
    ordered = _with_names(rows.frame.orderBy(*ORDER), columns, aliases)
    encoded = transform.apply(ordered, keep=list(aliases.values()))
    with warnings.catch_warnings(action="ignore", category=PaddingWarning):  # `check_long_rows` has the job's fix
        dataset = bridge.materialize(encoded, folder.root, spec, filesystem=folder.fs)
    return SetRecord(rows.rows, rows.positives, dataset.digest)


def _with_names(frame: DataFrame, columns: Sequence[str], aliases: Mapping[str, str]) -> DataFrame:
    """The features' columns under the user's names, and the columns in `aliases` under those."""
    positions = [f"f{index}" for index in range(len(columns))]
    return frame.select(*positions, *aliases).toDF(*columns, *aliases.values())
