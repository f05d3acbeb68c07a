"""Run the Spark half of a job on a table: read it, split it, infer and fit the features, and store the datasets."""

from __future__ import annotations

import dataclasses

from pyspark.sql import SparkSession

from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import columns_of, fit_chunks

from .._artifacts.counted_rows import NO_ROWS, read_counted_rows, write_counted_rows
from .._artifacts.prepared import data_tables
from .._artifacts.records import PreparedRecord, ReadType, Recipe, write_record
from .._artifacts.run import FEATURES, StoredRun
from .._assembly.inputs import check_suited
from .._assembly.targets.target import Target
from .._base.console import Console
from .._config.config import Config
from .._config.settings import is_small_table
from .._io.read import read_table
from .._io.table import DataSource, ReadRequest, Table
from .choose_features import candidates_of, choose_features, expected_columns, useless_columns, warn_of_columns
from .ingest import ingest
from .label_means import fit_label_means
from .labels import target_column_types
from .pieces import engine_for, folder_for_pieces
from .profile import profile
from .recipe import Features, check_names, feature_column_types, inherit_recipe, inherited_features, new_recipe
from .sets import DataSplits, TrainingChunks, counts_of, sizes_of
from .split import TEST, VALID, Splitter, splitter_for
from .splitting import SplitOutcome, print_split, rank, split_rows
from .store import store_sets
from .summary import print_summary


def run_etl(
    spark: SparkSession,
    source: DataSource,
    folder: Folder,
    scratch: str,
    config: Config,
    target: type[Target],
    earlier: StoredRun | None,
    console: Console,
) -> None:
    """Write the prepared data of `source` to `folder`. `earlier` is the parent run of a warm start, if any."""
    request = _request(config, earlier, scratch, console)
    table = read_table(spark, source, request)
    with folder_for_pieces(spark, folder, scratch) as spill_folder:
        if earlier is None:
            split, recipe, features = _with_new_recipe(table, config, target, spill_folder, console)
        else:
            split, recipe, features = _with_inherited_recipe(table, earlier, config, spill_folder, console)
        sets, counts, config = split
        check_suited(config.model, features)
        held_out_tables = _given_tables(spark, request, recipe, config)
        if held_out_tables:
            tables = list(sets.tables)
            for whole_set, other in held_out_tables.items():
                ingested, _ = ingest(other, features, Splitter(whole_set), config, spill_folder, console, recipe)
                rank(ingested, columns_of(features), spark, recipe.splits_by_weight)
                tables.append(ingested)
            sets = DataSplits(engine_for(spark, [split_table.table for split_table in tables]), tables)
            counts = counts_of(sets)
        sizes = sizes_of(sets, counts, config)

        training_rows = TrainingChunks(sets, table.fields)
        if earlier is None:
            # A retrieval model's vocabularies hold the ids that `recommend` returns, so words for missing values must
            # not change them.
            missing = None if target.retrieves else config.data.missing
            transform = fit_chunks(spark, training_rows, features, missing)
        else:
            transform = earlier.transform._extended(training_rows)
        for checked in (table, *held_out_tables.values()):
            transform._check_columns(checked.fields, spark)
        training_means = None
        counted_rows_sha256 = None
        if transform._label_means:
            counted = read_counted_rows(earlier.folder, earlier.record.data) if earlier else NO_ROWS
            transform, training_means, counted = fit_label_means(transform, sets, split.training_rows, counted)
            counted_rows_sha256 = write_counted_rows(folder, counted)
        print_summary(recipe, transform, sizes, config.data.every_label, console)
        earlier_transform = earlier.transform if earlier else None
        stored, coverage = store_sets(
            sets, sizes, transform, earlier_transform, training_means, config, target.label_dtype, folder
        )

    transform.save(folder.path(FEATURES), filesystem=folder.fs)
    decisions = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Recipe)}
    input_rows = sum(piece.rows for split_table in sets.tables for piece in split_table.table.pieces)
    record = PreparedRecord(
        **decisions,
        sets=stored,
        gaps=coverage,
        input_rows=input_rows,
        counted_rows_sha256=counted_rows_sha256,
        config=data_tables(config),
        given=config.given,
    )
    write_record(folder, record)


def _with_new_recipe(
    table: Table, config: Config, target: type[Target], folder: Folder, console: Console
) -> tuple[SplitOutcome, Recipe, Features]:
    """Split the table, and choose the features from the training rows alone.

    A row's set depends on the columns that features read. So whenever a column is left out, the rows are split again.
    """
    check_names(table, config, config.features)
    candidates, left_out = candidates_of(table, config)
    splitter = splitter_for(table, config)
    ingested, classes = ingest(table, config.features, splitter, config, folder, console, candidates=candidates)
    columns = expected_columns(candidates, config)
    while True:
        split = split_rows(table, ingested, columns, config)
        profiles = profile(split.sets, candidates, split.training_rows)
        useless = useless_columns(table, profiles, config)
        left_out |= useless
        candidates = [name for name in candidates if name not in useless]
        is_small = is_small_table(split.training_rows, len(candidates)) and not target.retrieves
        targets = ingested.targets if is_small else None
        features = choose_features(table, {name: profiles[name] for name in candidates}, left_out, config, targets)
        if list(columns_of(features)) == columns:
            break
        columns = list(columns_of(features))
    warn_of_columns({name: profiles[name] for name in candidates}, config, console)
    print_split(split, config, console)
    return split, new_recipe(table, features, left_out, classes, config), features


def _with_inherited_recipe(
    table: Table, earlier: StoredRun, config: Config, folder: Folder, console: Console
) -> tuple[SplitOutcome, Recipe, Features]:
    """Split the table for a warm start, which keeps the features of the `earlier` run."""
    recipe = earlier.record.data
    features = inherited_features(recipe)
    check_names(table, config, features)
    ingested, classes = ingest(table, features, splitter_for(table, config), config, folder, console, recipe)
    split = split_rows(table, ingested, list(columns_of(features)), config, earlier)
    print_split(split, config, console)
    return split, inherit_recipe(table, recipe, classes, config), features


def _request(config: Config, earlier: StoredRun | None, scratch: str, console: Console) -> ReadRequest:
    feature_types = feature_column_types(config.features) if earlier is None else earlier.record.data.columns
    target_types = target_column_types(config, earlier.record.data if earlier else None)
    # The columns to split and group by get types even if they are dropped.
    key_types: dict[str, ReadType] = {
        name: "any" for name in (config.split.by, config.split.time, config.data.group) if name
    }
    wants = key_types | feature_types | target_types
    request = ReadRequest(config.data, scratch, console, tuple(target_types), wants, needs_order=False)
    if earlier is None:
        return request
    return dataclasses.replace(request, others="text", habits=earlier.record.data.habits)


def _given_tables(spark: SparkSession, request: ReadRequest, recipe: Recipe, config: Config) -> dict[int, Table]:
    """Read the separate validation and test data that the config names, in the same way as the training rows."""
    group_types: dict[str, ReadType] = {config.data.group: "any"} if config.data.group else {}
    wants = group_types | recipe.columns | target_column_types(config, recipe)
    request = dataclasses.replace(request, wants=wants, others="text", habits=recipe.habits)
    sources = {VALID: config.data.valid, TEST: config.data.test}
    return {key: read_table(spark, source, request) for key, source in sources.items() if source is not None}
