"""Run the metrics' accumulators in Spark's tasks. The driver gets only the results, however many rows there are.

The rows have a column for each array that the metrics read, and `slice`, a hash of the value of `by`. They are
partitioned as each metric asks, each task emits a state for each of its slices, and a last stage merges those.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import operator
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Accumulator, Metric, Partitioning, Scores
from .._assembly.targets.target import take_rows
from .._base.errors import JobError
from .._io.table import collect_arrow
from .labelled import NO_ROWS
from .slices import indices_by_key

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

ROWS_PER_TASK = 1 << 20  # A task holds this many distinct scores in memory, or one group's if that has more.
SLICES_PER_TASK = 1 << 10

Metrics = Mapping[str, Metric]
WeightsAbove = Mapping[tuple[int, int], tuple[float, float]]  # `weight_above`, by the range's number and the slice


class Slices(NamedTuple):
    """The distinct values of `by` in ascending order, the `slice` of each, and how many tasks their rows need."""

    values: pa.ChunkedArray
    keys: list[int]
    tasks: int


def with_slice(frame: DataFrame) -> DataFrame:
    """Add `slice`, so that tasks needn't handle the type of the column `value`."""
    return frame.selectExpr("*", "xxhash64(value) AS slice")


def collect_slices(rows: DataFrame) -> Slices:
    """Collect the slices of the result of `with_slice`. Raises `JobError` if it is empty."""
    counts = collect_arrow(rows.groupBy("slice", "value").count())
    if not len(counts):
        raise JobError(NO_ROWS)
    counts = counts.take(pc.sort_indices(counts["value"]))
    tasks = max(pc.sum(counts["count"]).as_py() / ROWS_PER_TASK, len(counts) / SLICES_PER_TASK)
    return Slices(counts["value"], counts["slice"].to_pylist(), math.ceil(tasks))


@contextlib.contextmanager
def persisted(frame: DataFrame) -> Iterator[DataFrame]:
    try:
        yield frame.persist()
    finally:
        frame.unpersist()


def as_columns(rows: Arrays) -> dict[str, pa.Array]:
    """Convert arrays to columns that Spark takes: a matrix becomes lists, and a uint64 hash becomes a signed one."""
    columns = {}
    for name, array in rows.items():
        signed = array.view(np.int64) if array.dtype == np.uint64 else array
        columns[name] = pa.array(signed.ravel())
        if array.ndim == 2:
            columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], array.shape[1])
    return columns


def as_arrays(columns: pa.Table | pa.RecordBatch) -> Arrays:
    """Convert columns back to arrays. They must have at least one row."""
    rows = {}
    for name, column in zip(columns.schema.names, columns.columns, strict=True):
        if pa.types.is_nested(column.type):
            rows[name] = np.asarray(pc.list_flatten(column)).reshape(len(column), -1)
        else:
            rows[name] = np.asarray(column)
    return rows


def metrics_by_slice(rows: DataFrame, metrics: Metrics, slices: Slices) -> dict[int, Scores]:
    """Compute the metrics of each slice that has rows."""
    by_partitioning: dict[Partitioning, dict[str, Metric]] = collections.defaultdict(dict)
    for name, metric in metrics.items():
        by_partitioning[metric.partitioning][name] = metric
    with contextlib.ExitStack() as stack:
        parts = [
            stack.enter_context(STATES[partitioning](rows, chosen, slices))
            for partitioning, chosen in by_partitioning.items()
        ]
        states = functools.reduce(lambda first, second: first.union(second), parts)
        # Merging in the order of the tasks makes the rounding the same from one call to the next.
        states = states.repartition(slices.tasks, "slice").sortWithinPartitions("slice", "task")
        results = collect_arrow(_pickled_by_slice(states, functools.partial(_merge_states, metrics)))
    return {row["slice"]: _unpickled(row) for row in results.to_pylist()}


# On the driver: one function for each `Partitioning`, which gives a DataFrame of states.


@contextlib.contextmanager
def _states_of_any_rows(rows: DataFrame, metrics: Metrics, slices: Slices) -> Iterator[DataFrame]:
    # Each slice of each batch costs a call of every metric, so a slice's rows are brought together.
    if len(slices.keys) > 1:
        rows = rows.selectExpr("*", "xxhash64(*) AS row_hash").repartitionByRange(slices.tasks, "slice", "row_hash")
        rows = rows.drop("row_hash").sortWithinPartitions("slice")
    yield _pickled_by_slice(rows, functools.partial(_accumulate_batches, metrics))


@contextlib.contextmanager
def _states_by_group(rows: DataFrame, metrics: Metrics, slices: Slices) -> Iterator[DataFrame]:
    groups = _distinct_scores(rows, "group").repartition(slices.tasks, "slice", "group")
    yield _pickled_by_slice(groups, functools.partial(_accumulate_partition, metrics, {}))


@contextlib.contextmanager
def _states_by_score(rows: DataFrame, metrics: Metrics, slices: Slices) -> Iterator[DataFrame]:
    ranges = _distinct_scores(rows).repartitionByRange(slices.tasks, "slice", "score")
    # Spark samples the ranges' bounds anew for each query, and both queries must see the same ones.
    with persisted(ranges.selectExpr("*", "spark_partition_id() AS score_range")) as ranges:
        above = _weights_above(ranges) if slices.tasks > 1 else {}
        yield _pickled_by_slice(ranges, functools.partial(_accumulate_partition, metrics, above))


STATES = {"any": _states_of_any_rows, "by_group": _states_by_group, "by_score": _states_by_score}


def _distinct_scores(rows: DataFrame, *keys: str) -> DataFrame:
    """Merge the rows that have the same score and label, so that ties take no memory in a task."""
    if "weight" not in rows.columns:
        rows = rows.selectExpr("*", "1D AS weight")
    columns = ["slice", *keys, "score", "label"]
    return rows.groupBy(*columns).sum("weight").toDF(*columns, "weight")


def _weights_above(ranges: DataFrame) -> WeightsAbove:
    """Sum, for each part of a slice that has several, the negatives and the positives in the slice's higher ranges."""
    weights = ranges.selectExpr("score_range", "slice", "weight * (1 - label) AS n", "weight * label AS p")
    totals = weights.groupBy("score_range", "slice").sum("n", "p").collect()
    above = {}
    so_far: dict[int, tuple[float, float]] = {}
    for score_range, key, negatives, positives in sorted(totals, reverse=True):
        if key in so_far:
            above[score_range, key] = so_far[key]
        negatives_above, positives_above = so_far.get(key, (0.0, 0.0))
        so_far[key] = negatives_above + negatives, positives_above + positives
    return above


def _pickled_by_slice(
    frame: DataFrame, function: Callable[[Iterable[pa.RecordBatch]], Iterable[tuple[int, Any]]]
) -> DataFrame:
    """Run `function` on each partition, and return a row for each slice and value that it yields."""

    def run(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        for key, value in function(filter(len, batches)):
            pickled = zlib.compress(pickle.dumps(value), 1)  # A large confusion matrix is mostly zeros.
            yield pa.RecordBatch.from_pydict({"slice": pa.array([key], pa.int64()), "pickled": pa.array([pickled])})

    return frame.mapInArrow(run, "slice long, pickled binary").selectExpr("*", "spark_partition_id() AS task")


def _unpickled(row: Mapping[str, Any]) -> Any:
    return pickle.loads(zlib.decompress(row["pickled"]))


# In a task.


def _accumulate_batches(metrics: Metrics, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    """Yield the states of each slice, reading one batch at a time."""
    chunks = (chunk for batch in batches for chunk in _split_by_slice(as_arrays(batch)))
    for key, chunks_of_slice in itertools.groupby(chunks, operator.itemgetter(0)):
        accumulator = Accumulator(metrics)
        for _, rows in chunks_of_slice:
            accumulator.add(rows)
        yield key, accumulator.states


def _accumulate_partition(
    metrics: Metrics, above: WeightsAbove, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[int, Any]]:
    """Yield the states of each slice, from all of its rows in this partition at once."""
    all_batches = list(batches)
    if not all_batches:
        return
    for key, rows in _split_by_slice(as_arrays(pa.Table.from_batches(all_batches))):
        if above and (rows["score_range"][0], key) in above:
            rows["weight_above"] = np.array(above[rows["score_range"][0], key])
        yield key, {name: metric.state(rows) for name, metric in metrics.items()}


def _split_by_slice(rows: Arrays) -> Iterator[tuple[int, Arrays]]:
    for indices in indices_by_key(rows["slice"]):
        yield int(rows["slice"][indices[0]]), take_rows(rows, indices)


def _merge_states(metrics: Metrics, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Scores]]:
    """Merge the states of each slice, which come sorted by slice, and yield its results."""
    rows = (row for batch in batches for row in batch.to_pylist())
    for key, rows_of_slice in itertools.groupby(rows, operator.itemgetter("slice")):
        accumulator = Accumulator(metrics)
        for row in rows_of_slice:
            accumulator.merge(_unpickled(row))
        yield key, accumulator.results()
