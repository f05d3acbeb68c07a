"""Evaluate a run on a DataFrame. The rows are scored once, on the executors, and only metrics reach the driver."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter

from .._artifacts.run import StoredRun
from .._assembly.drift import warn_of_counted_drift
from .._assembly.inputs import Arrays
from .._assembly.targets.binary import Binary
from .._assembly.targets.multi_task import MultiTask
from .._assembly.targets.multiclass import Multiclass
from .._assembly.targets.registry import stored_target
from .._assembly.targets.retrieval import Retrieval
from .._assembly.targets.target import Scores, Target, linear, weights_of
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._etl.ingest import stored_column_sql
from .._etl.labels import TargetColumns, target_columns
from .._inference.executors import GAPS, on_executors, summed_gaps
from .._inference.predict import feature_columns
from .._io.table import Table, collect_arrow
from . import queries
from .labelled import NO_ROWS, labelled_rows, targets_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from .._inference.scorer import Scorer

ROW_COLUMNS = {"weight": pa.float64(), "group_key": pa.int64()}
LABEL_COLUMNS = ("label", "output", "loss")  # Each label has these columns, all doubles.
RETRIEVAL_COLUMNS = {"item": pa.int64(), "user_vector": pa.list_(pa.float32()), "item_vector": pa.list_(pa.float32())}


def evaluate_table(
    run: StoredRun, table: Table, by: str | None, device: DeviceKind | None, console: Console
) -> Scores | pa.Table:
    target = stored_target(run)
    observed = _observed(run, target, table, by, device).persist()
    try:
        counts = summed_gaps(row[0] for row in observed.where(f"{GAPS} IS NOT NULL").select(GAPS).collect())
        if not counts.any():
            raise JobError(NO_ROWS)
        warn_of_counted_drift(run, counts, console)
        slices = observed.select("slice").distinct()
        rows = [_rows_of(index, observed) for index in range(len(target.parts))]
        metric_tables = [_by_slice(part, part_rows, slices) for part, part_rows in zip(target.parts, rows, strict=True)]
        labels = list(run.config.data.labels)
        if by is not None:
            return _side_by_side(by, metric_tables, labels)
        scores = list(map(_whole_set, target.parts, rows, metric_tables))
        return dict(zip(labels, scores, strict=True)) if labels else scores[0]
    finally:
        observed.unpersist()


def read_columns(run: StoredRun, table: Table) -> dict[str, str]:
    """Return a SQL expression for each column that the features or the target read."""
    targets = target_columns(table, run.config)
    return {name: stored_column_sql(table, name, targets) for name in targets.names} | feature_columns(run, table)


def _observed(run: StoredRun, target: Target, table: Table, by: str | None, device: DeviceKind | None) -> DataFrame:
    """Score the table, and return a DataFrame of what the metrics need. `slice` is the value of `by`, or else 0."""
    if by is not None and pa.types.is_nested(table.arrow_types[table.names[table.position(by, "to group by")]]):
        raise JobError(f"by needs a column of single values, and {by!r} is nested. Derive one from it.")
    kept = ["0" if by is None else table.column(by, "to group by")]
    types = ROW_COLUMNS | {
        f"{name}{index}": pa.float64() for index in range(len(target.parts)) for name in LABEL_COLUMNS
    }
    types |= RETRIEVAL_COLUMNS if isinstance(target, Retrieval) else {}
    work = functools.partial(_observe, targets_of(run))
    frame = on_executors(run, table.frame, kept, read_columns(run, table), work, list(types.values()), device, True)
    return frame.toDF("slice", *types, GAPS)


def _observe(
    targets: TargetColumns,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    gaps: CoverageCounter | None,
) -> Iterator[pa.Array]:
    """Score one batch on an executor, and yield the columns that `_observed` declares, in its order."""
    target = scorer.target
    observed = scorer.observe(labelled_rows(targets, scorer, columns, start, gaps))
    weights = weights_of(observed)
    yield pa.array(weights)
    yield pa.array(observed["group"]) if "group" in observed else pa.nulls(len(weights))
    for index, part in enumerate(target.parts):
        part_observed = target.of_part(index, observed) if isinstance(target, MultiTask) else observed
        yield pa.array(part_observed["label"], from_pandas=True)
        yield pa.nulls(len(weights)) if isinstance(part, Retrieval) else pa.array(_outputs(part, part_observed))
        yield pa.array(part_observed["loss"]) if "loss" in part_observed else pa.nulls(len(weights))
    if isinstance(target, Retrieval):
        yield pa.array(observed["keys"].view(np.int64))
        for vectors in (observed["users"], observed["items"]):
            yield pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _outputs(part: Target, observed: Arrays) -> np.ndarray:
    return linear(part.link, observed["output"].astype(np.float64))


def _rows_of(index: int, observed: DataFrame) -> DataFrame:
    """Select the rows that have the label at `index`, with that label's columns under their plain names."""
    shared = [name for name in ("slice", *ROW_COLUMNS, *RETRIEVAL_COLUMNS) if name in observed.columns]
    return observed.selectExpr(*shared, *(f"{name}{index} AS {name}" for name in LABEL_COLUMNS)).where(
        "label IS NOT NULL"
    )


def _by_slice(part: Target, rows: DataFrame, slices: DataFrame) -> pa.Table:
    """Compute the metrics of the target's `score` in SQL, as a table with a row for each `slice`, sorted."""
    if isinstance(part, Retrieval):
        rows, candidates = _ranked(rows)
        sql_texts = queries.retrieval(part.config.model.recall_at, candidates)
    elif isinstance(part, Binary):
        sql_texts = queries.binary(bool(part.config.data.group))
    else:
        sql_texts = queries.multiclass() if isinstance(part, Multiclass) else queries.regression()
    frames = [slices, *(rows.sparkSession.sql(text, rows=rows) for text in sql_texts)]
    united = functools.reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), frames)
    names = part.metric_names
    merged = ", ".join(f"max(`{name}`) AS `{name}`" for name in names)
    table = collect_arrow(rows.sparkSession.sql(f"SELECT slice, {merged} FROM {{parts}} GROUP BY slice", parts=united))
    table = table.take(pc.sort_indices(table["slice"]))
    filled = {name: table[name].fill_null(0 if pa.types.is_integer(table[name].type) else np.nan) for name in names}
    return pa.table({"slice": table["slice"], **filled})


def _ranked(rows: DataFrame) -> tuple[DataFrame, int]:
    """Return the rows with their item's rank as `output`, and the number of distinct items."""
    distinct = collect_arrow(rows.select("item", "item_vector").dropDuplicates(["item"])).sort_by("item")
    items = _matrix(distinct["item_vector"].combine_chunks())
    task = functools.partial(_rank, distinct["item"].to_numpy(), items)
    columns = rows.select("slice", "weight", "label", "item", "user_vector")
    schema = columns.selectExpr("slice", "weight", "label AS output").schema
    return columns.mapInArrow(lambda batches: task(batches), schema), len(items)


def _rank(keys: np.ndarray, items: np.ndarray, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    from tensorspan.models.internal import ranks_among

    for batch in filter(len, batches):
        slices, weights, labels, item_keys, users = batch.columns
        ranks = ranks_among(_matrix(users), items, np.searchsorted(keys, item_keys.to_numpy()))
        is_query = (labels.to_numpy() == 1) & (weights.to_numpy() > 0)
        yield pa.record_batch([slices, weights, pa.array(ranks * is_query)], names=["slice", "weight", "output"])


def _matrix(lists: pa.Array) -> np.ndarray:
    return lists.flatten().to_numpy().reshape(len(lists), -1)


def _whole_set(part: Target, rows: DataFrame, found: pa.Table) -> Scores:
    """Turn a table of one slice into a dict of metrics, and add a multiclass label's confusion matrix."""
    (scores,) = found.drop_columns("slice").to_pylist()
    if isinstance(part, Multiclass):
        cells = collect_arrow(rows.sparkSession.sql(queries.CONFUSION, rows=rows))
        labels, predicted, weights, counts = (column.to_numpy() for column in cells.columns)
        scores |= part.confusion(labels, predicted.astype(np.intp), weights, counts)
    return dict(scores)


def _side_by_side(by: str, found: Sequence[pa.Table], labels: Sequence[str]) -> pa.Table:
    """Join the labels' metric tables into one. With several labels, each metric's name ends in its label's."""
    names = [by]
    columns = [found[0]["slice"]]
    for table, suffix in zip(found, [f"_{label}" for label in labels] or [""], strict=True):
        names += [f"{name}{suffix}" for name in table.column_names[1:]]
        columns += table.columns[1:]
    return pa.table(columns, names=names)
