"""A pipeline whose rows go through Spark's own shuffle. It works with every kind of session."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from .._base.ship import ship_task
from .._sources.opening import open_source
from .packed import PackedRows, bucket_edges, concat_packed
from .pipeline import RUN_BYTES, ShufflePipeline, Step
from .wire import DDL, from_batches, to_batches

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

T = TypeVar("T")


@dataclass(frozen=True)
class SparkShufflePipeline:
    """A pipeline as a lazy DataFrame. Spark's settings and the data's size decide how many buckets a task gets."""

    frame: DataFrame  # has the schema `DDL`
    dtype: np.dtype

    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        gathered = self.frame.repartition("bucket").sortWithinPartitions("bucket")
        task = ship_task(functools.partial(_on_records, step, self.dtype, whole))
        return SparkShufflePipeline(gathered.mapInArrow(task, DDL), dtype)

    def collect(self) -> Iterator[PackedRows]:
        source = open_source(self.frame, None)
        return from_batches(source.read([(index,) for index in range(len(source.schema))], whole=True), self.dtype)


def spark_pipeline(
    session: SparkSession, items: Sequence[T], tasks: int, step: Callable[[T], Iterable[PackedRows]], dtype: np.dtype
) -> SparkShufflePipeline:
    """Start a pipeline that runs `step` on each item, in `tasks` Spark tasks."""
    numbers = session.range(0, len(items), 1, tasks)
    return SparkShufflePipeline(numbers.mapInArrow(ship_task(functools.partial(_on_items, step, items)), DDL), dtype)


def _on_items(
    step: Callable[[T], Iterable[PackedRows]], items: Sequence[T], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for number in batch.column(0).to_pylist():
            yield from to_batches(step(items[number]))


def _on_records(
    step: Step, dtype: np.dtype, whole: bool, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    parts = from_batches(batches, dtype)
    return to_batches(step(_whole_buckets(parts) if whole else parts))


def _whole_buckets(parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    """Regroup rows that are sorted by bucket into parts of about `RUN_BYTES` that split no bucket."""
    waiting: list[PackedRows] = []
    size = 0
    for part in parts:
        edges = bucket_edges(part)
        if waiting and waiting[-1].buckets[-1] == part.buckets[0]:
            edges = edges[1:]
        row_bytes = part.nbytes / len(part)
        start = 0
        for edge in edges[:-1]:
            if size + (edge - start) * row_bytes >= RUN_BYTES:
                yield concat_packed([*waiting, part.slice(start, edge)])
                waiting = []
                size = 0
                start = edge
        waiting.append(part.slice(start, len(part)))
        size += int((len(part) - start) * row_bytes)
    if waiting:
        yield concat_packed(waiting)
