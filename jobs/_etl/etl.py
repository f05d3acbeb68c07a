"""The Spark half of a job: read, infer, split, fit and store."""

from __future__ import annotations

import dataclasses

from pyspark.sql import SparkSession

from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import check_columns, columns_of, fit_chunks

from .._assembly.inputs import check_suited
from .._base.console import Console
from .._config.config import Config
from .._reading.read import read_table
from .._reading.table import DataSource, Request, Table
from .._store.prepared import data_tables
from .._store.records import PreparedRecord, Recipe, Want, write_record
from .._store.run import FEATURES, StoredRun
from .choose import candidates_of
from .intake import take_in
from .labels import target_wants
from .pieces import engine_for, folder_for_pieces
from .profile import profile
from .ranks import Content, rank_rows
from .recipe import Features, check_names, choose_recipe, feature_wants, inherit_recipe, inherited_features
from .sets import Sets, SplitTable, TrainingChunks, settled
from .split import TEST, VALID, Splitter, splitter_for
from .store import store_sets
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
    with folder_for_pieces(spark, folder, scratch) as for_pieces:
        if earlier is None:
            main, recipe, features = _with_new_recipe(table, config, for_pieces, console)
        else:
            main, recipe, features = _with_inherited_recipe(table, earlier.record.data, config, for_pieces, console)
        check_suited(config.model, features)
        given = _given_tables(spark, request, recipe, config)
        tables = [main]
        for whole_set, other in given.items():
            tables.append(take_in(other, features, Splitter(whole_set), config, for_pieces, console, recipe)[0])

        engine = engine_for(spark, [own.table for own in tables])
        rank_rows(engine, [_content(own, features) for own in tables])
        sets, sizes = settled(Sets(engine, tables), config)
        training_rows = TrainingChunks(sets, table.fields)
        if earlier is None:
            transform = fit_chunks(spark, training_rows, features)
        else:
            transform = earlier.transform._extended(training_rows)
        for checked in (table, *given.values()):
            check_columns(checked.fields, transform._encoder, transform._zones)
        print_summary(recipe, transform, sizes, config.data.every_label, console)
        stored, gaps = store_sets(sets, sizes, transform, earlier.transform if earlier else None, config, folder)

    transform.save(folder.path(FEATURES), filesystem=folder.fs)
    decisions = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Recipe)}
    input_rows = sum(piece.rows for own in tables for piece in own.table.pieces)
    record = PreparedRecord(
        **decisions, sets=stored, gaps=gaps, input_rows=input_rows, config=data_tables(config), given=config.given
    )
    write_record(folder, record)


def _with_new_recipe(
    table: Table, config: Config, folder: Folder, console: Console
) -> tuple[SplitTable, Recipe, Features]:
    check_names(table, config, config.features)
    candidates, _ = candidates_of(table, config)
    splitter = splitter_for(table, config)
    taken, classes = take_in(table, config.features, splitter, config, folder, console, candidates=candidates)
    engine = engine_for(table.frame.sparkSession, [taken.table])
    profiles = dict(zip(candidates, profile(engine, taken.table, candidates, taken.targets), strict=True))
    return taken, *choose_recipe(table, profiles, classes, config, console)


def _with_inherited_recipe(
    table: Table, earlier: Recipe, config: Config, folder: Folder, console: Console
) -> tuple[SplitTable, Recipe, Features]:
    features = inherited_features(earlier)
    check_names(table, config, features)
    splitter = splitter_for(table, config)
    taken, _ = take_in(table, features, splitter, config, folder, console, earlier)
    return taken, inherit_recipe(table, earlier, config), features


def _content(table: SplitTable, features: Features) -> Content:
    split_by = [] if table.splitter.column is None else [table.splitter.column]
    return Content(table.table, [*columns_of(features), *split_by], table.targets)


def _request(config: Config, earlier: StoredRun | None, scratch: str, console: Console) -> Request:
    of_features = feature_wants(config.features) if earlier is None else earlier.record.data.columns
    of_target = target_wants(config, earlier.record.data if earlier else None)
    # These are typed even if they are dropped.
    of_keys: dict[str, Want] = {name: "any" for name in (config.split.by, config.split.time, config.data.group) if name}
    wants = of_keys | of_features | of_target
    request = Request(config.data, scratch, console, tuple(of_target), wants, needs_order=False)
    if earlier is None:
        return request
    return dataclasses.replace(request, others="text", habits=earlier.record.data.habits)


def _given_tables(spark: SparkSession, request: Request, recipe: Recipe, config: Config) -> dict[int, Table]:
    """The validation and test rows that come from data of their own, read as the training rows were."""
    of_group: dict[str, Want] = {config.data.group: "any"} if config.data.group else {}
    wants = of_group | recipe.columns | target_wants(config, recipe)
    request = dataclasses.replace(request, wants=wants, others="text", habits=recipe.habits)
    sources = {VALID: config.data.valid, TEST: config.data.test}
    return {key: read_table(spark, source, request) for key, source in sources.items() if source is not None}
