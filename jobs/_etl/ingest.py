"""Make the ETL's one pass over the input, which spills the rows to scratch files and checks labels and weights."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import in_chunks
from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._arrow.schema import REFUSED, is_list
from tensorspan.bridge._arrow.vector_rows import holds_vectors
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import Feature, columns_of, unfitted_encoder

from .._artifacts.records import AnyClasses, Recipe
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._io import label_texts
from .._io.class_texts import class_type
from .._io.finite import is_number
from .._io.table import Table, map_partitions_json
from .labels import (
    TargetColumns,
    TargetStats,
    check_target,
    known_classes,
    merge_target_stats,
    target_columns,
    with_classes,
    with_label_stats,
)
from .pieces import PROBE, Piece, SpilledTable, engine_for, size_of
from .sets import SplitTable
from .split import TEST, VALID, Splitter, parsed_time_column
from .totals import find_totals


def ingest(
    table: Table,
    features: Mapping[str, Feature],
    splitter: Splitter,
    config: Config,
    folder: Folder,
    console: Console,
    known: Recipe | None = None,
    candidates: Sequence[str] = (),
) -> tuple[SplitTable, dict[str, AnyClasses]]:
    """Spill the columns that the job reads, and the `candidates` for features. Also return each label's classes.

    `known` has the classes that training has already seen. Training rows may add classes, and other rows may not.
    """
    targets = target_columns(table, config)
    for name in columns_of(features):
        table.column(name, "for a feature")
    vectors, list_columns = _vector_and_list_columns(table, features, candidates)
    split_by = [] if splitter.column is None else [splitter.column]
    names = tuple(dict.fromkeys([*columns_of(features), *candidates, *split_by, *targets.names]))

    expressions = [_expression(table, name, vectors, targets, config) for name in names]
    pieces = SpilledTable(folder, names, frozenset(vectors))
    pieces, summary = _store_rows(table, expressions, pieces, targets, list_columns)

    classes = check_target(summary, table, config, console, known)
    if known is not None and splitter.whole_set in (VALID, TEST):
        for name, training_classes in known_classes(known, config).items():
            if isinstance(training_classes, list):
                classes[name] = training_classes
    engine = engine_for(table.frame.sparkSession, [pieces])
    totals = {} if config.data.keep_totals else find_totals(engine, pieces, targets, summary.numbers)
    rows = sum(piece.rows for piece in pieces.pieces)
    weighted_rows = summary.weights.nonzero if targets.weight else rows
    _report_rows_left_out(table, rows - weighted_rows, totals, console)
    targets = with_label_stats(with_classes(targets, classes), summary, totals)
    return SplitTable(pieces, targets, splitter, weighted_rows), classes


def _vector_and_list_columns(
    table: Table, features: Mapping[str, Feature], candidates: Sequence[str]
) -> tuple[set[str], set[str]]:
    """Return the columns that are read as vectors, and all that may give several values for a row."""
    inputs = unfitted_encoder(features, table.fields).inputs()
    configured = columns_of(features)
    vectors = {input.column for input in inputs if input.form == "vector"}
    vectors |= {name for name in candidates if name not in configured and holds_vectors(table.arrow_types[name])}
    lists = {input.column for input in inputs if input.multi}
    lists |= {name for name in candidates if is_list(table.arrow_types[name])}
    return vectors, lists | vectors


def _report_rows_left_out(table: Table, weightless: int, totals: Mapping[str, float], console: Console) -> None:
    if weightless:
        console.say(f"{weightless:,} row(s) of {table.source} have the weight 0, and are left out")
    for name, total in totals.items():
        console.note(
            f"a row of totals is left out of {table.source}: its {name!r} is {total:.15g}, the sum of all other rows. "
            "If it is a real row, set keep_totals = true under [data]."
        )


def _expression(table: Table, name: str, vectors: set[str], targets: TargetColumns, config: Config) -> str:
    """Return the SQL for one column to spill. A split column of text is parsed with `date_format`, if that is set."""
    if name == parsed_time_column(table, config):
        assert config.split.time is not None and config.data.date_format is not None
        text = table.column(config.split.time, "to split by")
        pattern = f"CAST(X'{config.data.date_format.encode().hex()}' AS STRING)"  # Hex bytes need no escaping.
        return f"coalesce(CAST(try_to_timestamp({text}, {pattern}) AS STRING), {text})"
    return table.column(name, "to read") if name in vectors else stored_column_sql(table, name, targets)


def _store_rows(
    table: Table, expressions: list[str], pieces: SpilledTable, targets: TargetColumns, list_columns: set[str]
) -> tuple[SpilledTable, TargetStats]:
    """Spill each partition as pieces. Return the spilled table, and the statistics of its labels and weights."""
    task = functools.partial(_store_partition, pieces, targets, list_columns)
    reports = map_partitions_json(table.frame.selectExpr(*expressions), task, table.is_small)

    written = []
    for report in reports:
        for *file_and_sizes, start in report["pieces"]:
            written.append(Piece._make([*file_and_sizes, RowLocation(*start)]))
    if not written:
        raise JobError(f"{table.source} is empty: it has columns, and no rows.")
    summaries = [report["summary"] for report in reports if report["pieces"]]
    return replace(pieces, pieces=tuple(written)), merge_target_stats(summaries)


def stored_column_sql(table: Table, name: str, targets: TargetColumns) -> str:
    """Return SQL for a column as it is spilled.

    A type that can't be hashed or read as a label is cast to text, so that any column can be a label, a group or the
    key of a split.
    """
    column = table.column(name, "to read")
    field = table.fields[name]
    want = next((label.want for label in targets.labels if label.name == name), None)
    is_unreadable_binary_label = want == "text" and not label_texts.is_readable(field.type)
    is_unreadable_class = want == "category" and not class_type(field.type) and not is_string(field.type)
    if is_unreadable_binary_label or is_unreadable_class:
        return f"CAST({column} AS STRING)"
    text_type = "STRING"
    while is_list(field.type):
        field = field.type.value_field
        text_type = f"ARRAY<{text_type}>"
    return column if _is_hashable(field) else f"CAST({column} AS {text_type})"


def _is_hashable(field: pa.Field) -> bool:
    """Return whether values of this field's type can be hashed to 64-bit keys without a cast."""
    type = field.type
    if pa.types.is_null(type):
        return REFUSED not in (field.metadata or {})
    is_time = pa.types.is_date(type) or pa.types.is_timestamp(type)
    is_bytes = is_string(type) or type in (pa.binary(), pa.large_binary())
    return bool(is_number(type) or pa.types.is_boolean(type) or is_time or is_bytes)


def _store_partition(
    pieces: SpilledTable,
    targets: TargetColumns,
    list_columns: set[str],
    batches: Iterable[pa.RecordBatch],
    partition: int | None,
) -> str:
    """Write one partition's batches as pieces, and return the pieces and their label statistics as JSON."""
    pieces.folder.check_shared(PROBE)
    stored = []
    summaries = []
    rows = 0
    for arrays in in_chunks(batches):
        file, columns = pieces.write(arrays)
        named = dict(zip(pieces.names, arrays, strict=True))
        list_bytes = sum(named[name].nbytes for name in list_columns)
        stored.append(Piece(file, len(arrays[0]), size_of(named), list_bytes, RowLocation(rows, partition)))
        summaries.append(targets.summary(columns, len(arrays[0])))
        rows += len(arrays[0])
    return json.dumps({"pieces": stored, "summary": merge_target_stats(summaries) if stored else None})
