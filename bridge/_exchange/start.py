"""Start a shuffle pipeline of the kind that suits the session."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from .._base.spark import is_this_machine, task_slots
from .._sources.source import Paths
from .packed import PackedRows
from .pipeline import LocalShufflePipeline, ShufflePipeline
from .through_files import FileShufflePipeline, run_tasks, write_parts
from .through_spark import SparkShufflePipeline, spark_pipeline
from .wire import DDL, to_batches

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from .._sources.spark import SparkSource

T = TypeVar("T")
PartitionStep = Callable[[Iterable[pa.RecordBatch]], Iterable[PackedRows]]

MOST_ITEMS_A_TASK = 8


def pipeline_from_items(
    session: SparkSession | None, items: Sequence[T], step: Callable[[T], Iterable[PackedRows]], dtype: np.dtype
) -> ShufflePipeline:
    """Start a pipeline that runs `step` on each of some small items. Without a session, it runs in this process."""
    if session is None:
        return LocalShufflePipeline(_on_each(step, items))
    tasks = min(max(2 * (task_slots(session) or len(items)), len(items) // MOST_ITEMS_A_TASK), len(items))
    if not is_this_machine(session):
        return spark_pipeline(session, items, tasks, step, dtype)
    context = session.sparkContext
    return FileShufflePipeline(
        context, functools.partial(run_tasks, context, items, tasks, functools.partial(_on_each, step)), dtype
    )


def pipeline_from_source(
    session: SparkSession, source: SparkSource, paths: Paths, step: PartitionStep, dtype: np.dtype
) -> ShufflePipeline:
    """Start a pipeline that runs `step` on each partition of a DataFrame."""
    source.check_ends()
    if not is_this_machine(session):
        return SparkShufflePipeline(source.mapped(paths, functools.partial(_as_records, step), DDL), dtype)

    def job(folder: str) -> list[str]:
        return source.run_in_tasks(paths, functools.partial(_into_files, step, folder))

    return FileShufflePipeline(session.sparkContext, job, dtype)


def _on_each(step: Callable[[T], Iterable[PackedRows]], items: Iterable[T]) -> Iterator[PackedRows]:
    for item in items:
        yield from step(item)


def _as_records(step: PartitionStep, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return to_batches(step(batches))


def _into_files(step: PartitionStep, folder: str, batches: Iterable[pa.RecordBatch], _: int | None) -> str:
    return write_parts(step(batches), folder)
