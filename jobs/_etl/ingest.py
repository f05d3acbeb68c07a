"""The one pass over a table: it stores the rows as pieces, and checks their labels and weights."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import (
    REFUSED,
    Feature,
    check_shared,
    columns_of,
    holds_vectors,
    in_chunks,
    is_list,
    is_string,
    unfitted_encoder,
)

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
    merged_summary,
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
    """Store the columns that the job reads, and `candidates` for features. Also return each label's classes.

    `known` has the classes that training has met. Training rows add theirs, and other rows keep to those.
    """
    targets = target_columns(table, config)
    for name in columns_of(features):
        table.column(name, "for a feature")
    inputs = unfitted_encoder(features, table.fields).inputs()
    vectors = {input.column for input in inputs if input.want == "vector"}
    vectors |= {
        name for name in candidates if name not in columns_of(features) and holds_vectors(table.arrow_types[name])
    }
    several = {input.column for input in inputs if input.multi}
    several |= {name for name in candidates if is_list(table.arrow_types[name])} | vectors
    split_by = [] if splitter.column is None else [splitter.column]
    names = tuple(dict.fromkeys([*columns_of(features), *candidates, *split_by, *targets.names]))

    expressions = [_expression(table, name, vectors, targets, config) for name in names]
    pieces = SpilledTable(folder, names, frozenset(vectors))
    pieces, summary = _store_rows(table, expressions, pieces, targets, several)

    classes = check_target(summary, table, config, console, known)
    if known is not None and splitter.whole_set in (VALID, TEST):
        classes |= {name: own for name, own in known_classes(known, config).items() if isinstance(own, list)}
    engine = engine_for(table.frame.sparkSession, [pieces])
    totals = {} if config.data.keep_totals else find_totals(engine, pieces, targets, summary.numbers)
    rows = sum(piece.rows for piece in pieces.pieces)
    weighty_rows = summary.weights.nonzero if targets.weight else rows
    _tell_of_rows_left_out(table, rows - weighty_rows, totals, console)
    targets = with_label_stats(with_classes(targets, classes), summary, totals)
    return SplitTable(pieces, targets, splitter, weighty_rows), classes


def _tell_of_rows_left_out(table: Table, weightless: int, totals: Mapping[str, float], console: Console) -> None:
    if weightless:
        console.say(f"{weightless:,} row(s) of {table.source} have the weight 0, and are left out")
    for name, total in totals.items():
        console.note(
            f"a row of totals is left out of {table.source}: its {name!r} is {total:.15g}, the sum of all other rows. "
            "If it is a real row, set keep_totals = true under [data]."
        )


def _expression(table: Table, name: str, vectors: set[str], targets: TargetColumns, config: Config) -> str:
    """Return the SQL for one of the pieces' columns."""
    if name == parsed_time_column(table, config):
        assert config.split.time is not None and config.data.date_format is not None
        text = table.column(config.split.time, "to split by")
        pattern = f"CAST(X'{config.data.date_format.encode().hex()}' AS STRING)"  # The user's text stays text.
        return f"coalesce(CAST(try_to_timestamp({text}, {pattern}) AS STRING), {text})"
    return table.column(name, "to read") if name in vectors else stored_column_sql(table, name, targets)


def _store_rows(
    table: Table, expressions: list[str], pieces: SpilledTable, targets: TargetColumns, several: set[str]
) -> tuple[SpilledTable, TargetStats]:
    task = functools.partial(_store_partition, pieces, targets, several)
    reports = map_partitions_json(table.frame.selectExpr(*expressions), task, table.is_small)

    found = [Piece._make([*sizes, RowLocation(*start)]) for report in reports for *sizes, start in report["pieces"]]
    if not found:
        raise JobError(f"{table.source} is empty: it has columns, and no rows.")
    summaries = [report["summary"] for report in reports if report["pieces"]]
    return replace(pieces, pieces=tuple(found)), merged_summary(summaries)


def stored_column_sql(table: Table, name: str, targets: TargetColumns) -> str:
    """SQL for a column. Anything can be a label, a group or the key of a split, if need be by its text."""
    column = table.column(name, "to read")
    field = table.fields[name]
    want = next((label.want for label in targets.labels if label.name == name), None)
    is_no_binary = want == "text" and not label_texts.is_readable(field.type)
    if is_no_binary or (want == "category" and not class_type(field.type) and not is_string(field.type)):
        return f"CAST({column} AS STRING)"
    form = "STRING"
    while is_list(field.type):
        field = field.type.value_field
        form = f"ARRAY<{form}>"
    return column if _has_keys(field) else f"CAST({column} AS {form})"


def _has_keys(field: pa.Field) -> bool:
    type = field.type
    if pa.types.is_null(type):
        return REFUSED not in (field.metadata or {})
    is_time = pa.types.is_date(type) or pa.types.is_timestamp(type)
    is_bytes = is_string(type) or type in (pa.binary(), pa.large_binary())
    return bool(is_number(type) or pa.types.is_boolean(type) or is_time or is_bytes)


def _store_partition(
    pieces: SpilledTable,
    targets: TargetColumns,
    several: set[str],
    batches: Iterable[pa.RecordBatch],
    partition: int | None,
) -> str:
    check_shared(pieces.folder, PROBE)
    stored = []
    summaries = []
    rows = 0
    for arrays in in_chunks(batches):
        file, columns = pieces.write(arrays)
        named = dict(zip(pieces.names, arrays, strict=True))
        list_bytes = sum(named[name].nbytes for name in several)
        stored.append(Piece(file, len(arrays[0]), size_of(named), list_bytes, RowLocation(rows, partition)))
        summaries.append(targets.summary(columns, len(arrays[0])))
        rows += len(arrays[0])
    return json.dumps({"pieces": stored, "summary": merged_summary(summaries) if stored else None})
