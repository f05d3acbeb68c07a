"""Run a task on each partition of an RDD, in Python workers that may lack tensorspan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import RDD, TaskContext

from .._base.ship import executor_errors, ship_task
from .query import Query
from .route import Task

Reader = Callable[[Iterable[Any]], Iterable[pa.RecordBatch]]  # turns a partition's elements into batches


def run_on_rdd(query: Query, rdd: RDD, reader: Reader, task: Task) -> list[str]:
    reports = rdd.mapPartitions(ship_task(functools.partial(_report, reader, task)))
    with executor_errors():
        return list(query.run_job(reports.collect))


def _report(reader: Reader, task: Task, elements: Iterable[Any]) -> Iterator[str]:
    context = TaskContext.get()
    assert context is not None
    yield task(reader(elements), context.partitionId())
