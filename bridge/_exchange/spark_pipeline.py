"""The pipeline whose steps run in Spark's tasks, with Spark's shuffle between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from .._base.ship import ship_task
from .._base.spark import task_slots
from .._sources.opening import open_source
from .._sources.source import Paths
from . import wire
from .packed import PackedRows, bucket_edges, concat_packed
from .partitioning import round_robin_sql
from .pipeline import Reports, ShufflePipeline, Step, StepOutput, reports_by_name

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from .._sources.spark import SparkSource

T = TypeVar("T")
PartitionStep = Callable[[Iterable[pa.RecordBatch]], Iterable[StepOutput]]

TASK_BYTES = 256 << 20  # Each task has a fixed cost, so a pipeline has as few as keep all cores busy, up to this size.
PART_BYTES = 8 << 20  # Small buckets are passed to a step together, up to this size.


@dataclass(frozen=True)
class SparkShufflePipeline:
    """A pipeline as a lazy DataFrame with the schema `wire.DDL`.

    Each shuffle has `partitions` partitions. If that is None, Spark's settings and adaptive execution decide.
    """

    frame: DataFrame
    partitions: int | None

    def shuffled(self, dtype: np.dtype, step: Step, *, whole_buckets: bool = True) -> ShufflePipeline:
        from pyspark.sql.functions import expr

        if self.partitions is None:
            shuffled = self.frame.repartition("bucket")
        else:
            shuffled = self.frame.repartition(self.partitions, expr(round_robin_sql("bucket", self.partitions)))
        task = ship_task(functools.partial(_run_on_shuffled, step, dtype, whole_buckets))
        return SparkShufflePipeline(shuffled.sortWithinPartitions("bucket").mapInArrow(task, wire.DDL), self.partitions)

    def collect_rows(self, dtype: np.dtype) -> Iterator[PackedRows]:
        return (wire.decode_rows(batch, dtype) for batch in self._batches() if batch.num_rows)

    def collect_reports(self) -> Reports:
        return reports_by_name(report for batch in self._batches() for report in wire.decode_reports(batch))

    def _batches(self) -> Iterable[pa.RecordBatch]:
        source = open_source(self.frame, None)
        return source.read([(index,) for index in range(len(source.schema))], whole=True)


def pipeline_from_items(
    session: SparkSession, items: Sequence[T], step: Callable[[T], Iterable[StepOutput]], size: int
) -> ShufflePipeline:
    """Start a pipeline that runs `step` on each of some small items, such as files that hold `size` bytes in all."""
    slots = task_slots(session)
    partitions = slots * math.ceil(size / (slots * TASK_BYTES)) if slots else None
    indices = session.range(0, len(items), 1, min(len(items), partitions or len(items)))
    task = ship_task(functools.partial(_run_on_items, step, items))
    return SparkShufflePipeline(indices.mapInArrow(task, wire.DDL), partitions)


def pipeline_from_source(source: SparkSource, paths: Paths, step: PartitionStep) -> ShufflePipeline:
    """Start a pipeline that runs `step` on each partition of a DataFrame's columns."""
    source.check_ends()
    frame = source.map_partitions(paths, functools.partial(_run_on_partition, step), wire.DDL)
    return SparkShufflePipeline(frame, partitions=None)


def _run_on_items(
    step: Callable[[T], Iterable[StepOutput]], items: Sequence[T], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for index in batch.column(0).to_pylist():
            yield from wire.encode(step(items[index]))


def _run_on_partition(step: PartitionStep, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return wire.encode(step(batches))


def _run_on_shuffled(
    step: Step, dtype: np.dtype, whole_buckets: bool, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Run `step` on the rows among a task's records, and pass on the reports of earlier steps."""
    earlier_reports = []

    def parts() -> Iterator[PackedRows]:
        for batch in batches:
            reports, rows = wire.split_off_reports(batch)
            earlier_reports.extend(wire.decode_reports(reports))
            if rows.num_rows:
                yield wire.decode_rows(rows, dtype)

    yield from wire.encode(step(_in_whole_buckets(parts()) if whole_buckets else parts()))
    yield from wire.encode(earlier_reports)


def _in_whole_buckets(parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    """Regroup rows that are sorted by bucket into parts of about `PART_BYTES` that split no bucket."""
    waiting: list[PackedRows] = []
    size = 0
    for part in parts:
        edges = bucket_edges(part)
        if waiting and waiting[-1].buckets[-1] == part.buckets[0]:
            edges = edges[1:]
        row_bytes = part.nbytes / len(part)
        start = 0
        for edge in edges[:-1]:
            if size + (edge - start) * row_bytes >= PART_BYTES:
                yield concat_packed([*waiting, part.slice(start, edge)])
                waiting = []
                size = 0
                start = edge
        waiting.append(part.slice(start, len(part)))
        size += int((len(part) - start) * row_bytes)
    if waiting:
        yield concat_packed(waiting)
