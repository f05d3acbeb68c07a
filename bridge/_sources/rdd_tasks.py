"""Run a task on each partition of an RDD, in Python workers that may lack tensorspan."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import RDD, TaskContext

from .._base.ship import executor_errors, shipped
from .query import JobThreads
from .route import Task

MANY_OBJECTS = 30_000

Reader = Callable[[Iterable[Any]], Iterable[pa.RecordBatch]]  # a partition's elements to its batches


def run_on_rdd(threads: JobThreads, rdd: RDD, reader: Reader, task: Task) -> list[str]:
    reports = rdd.mapPartitions(shipped(functools.partial(_report, reader, task)))
    with executor_errors():
        return list(threads.run(reports.collect))


def _report(reader: Reader, task: Task, elements: Iterable[Any]) -> Iterator[str]:
    _spare_the_collector()
    context = TaskContext.get()
    assert context is not None
    yield task(reader(elements), context.partitionId())


def _spare_the_collector() -> None:
    """Spark collects garbage after every task, and visiting all of NumPy's and pyarrow's objects takes longer than a
    small partition does. So exempt those that are alive, which in a worker's life happens once or twice.
    """
    if len(gc.get_objects()) > MANY_OBJECTS:
        gc.collect()
        gc.freeze()
