"""A shuffle through local files, for a session whose tasks all run on this machine.

A step writes its rows to files, sorted by bucket, and each task of the next step memory-maps its ranges of them. That
keeps the bytes out of the JVM, where moving them would cost more than all the steps.
"""

from __future__ import annotations

import functools
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from .._base.ship import executor_errors, ship_task
from .packed import PackedRows, concat_packed
from .pipeline import RUN_BYTES, ShufflePipeline, Step

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")
Job = Callable[[str], list[str]]  # runs tasks that write into a folder, and returns what `write_parts` gave each

TASKS_A_CORE = 2
TASK_BYTES = 256 << 20


@dataclass(frozen=True)
class FileShufflePipeline:
    context: SparkContext
    job: Job
    dtype: np.dtype

    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        return FileShufflePipeline(self.context, functools.partial(self._then, step, whole), dtype)

    def collect(self) -> Iterator[PackedRows]:
        with _scratch() as folder:
            for file in self._files(folder):
                yield _read(file, self.dtype)

    def _files(self, folder: str) -> list[str]:
        return [file for report in self.job(folder) for file in json.loads(report)]

    def _then(self, step: Step, whole: bool, into: str) -> list[str]:
        with _scratch() as folder:
            files = self._files(folder)
            runs, size = _runs(files, self.dtype)
            tasks = max(TASKS_A_CORE * self.context.defaultParallelism, size // TASK_BYTES)
            return run_tasks(
                self.context, runs, tasks, functools.partial(_on_runs, step, files, self.dtype, whole), into
            )


def run_tasks(
    context: SparkContext,
    items: Sequence[T],
    tasks: int,
    step: Callable[[Iterator[T]], Iterable[PackedRows]],
    into: str,
) -> list[str]:
    """Divide the items among Spark tasks, run `step` on each task's share, and write its rows to the folder `into`."""
    if not items:
        return []
    numbers = context.parallelize(range(len(items)), min(tasks, len(items)))
    with executor_errors():
        return numbers.mapPartitions(ship_task(functools.partial(_task, step, items, into))).collect()


def write_parts(parts: Iterable[PackedRows], folder: str) -> str:
    """Write each part to a file with a random name, so that attempts don't collide. Return the paths as JSON."""
    files = []
    for part in filter(len, parts):
        part = part.by_bucket()
        buffers = [None, pa.py_buffer(part.rows.view(np.uint8))]
        columns = {
            "buckets": part.buckets,
            "rows": pa.Array.from_buffers(pa.binary(part.rows.itemsize), len(part), buffers),
        }
        batch = pa.record_batch(columns if part.tails is None else columns | {"tails": part.tails})
        files.append(os.path.join(folder, uuid.uuid4().hex))
        with pa.ipc.new_file(files[-1], batch.schema) as writer:
            writer.write_batch(batch)
    return json.dumps(files)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder on the disk of Spark's own shuffle, inside one that Spark deletes when it stops."""
    from pyspark import SparkFiles

    return tempfile.TemporaryDirectory(prefix="tensorspan-", dir=SparkFiles.getRootDirectory())


def _read(file: str, dtype: np.dtype) -> PackedRows:
    with pa.memory_map(file) as source:
        buckets, rows, *tails = pa.ipc.open_file(source).get_batch(0).columns
    return PackedRows(np.frombuffer(rows.buffers()[1], dtype, len(rows)), buckets.to_numpy(), *tails)


def _runs(files: Sequence[str], dtype: np.dtype) -> tuple[list[tuple[int, int]], int]:
    """Return ranges of buckets, each of about `RUN_BYTES` or a single bucket, and the total size in bytes."""
    parts = [_read(file, dtype) for file in files]
    buckets = np.arange(max((part.buckets[-1] + 2 for part in parts), default=1), dtype=np.int32)
    bytes_before = np.zeros(len(buckets))
    for part in parts:
        bytes_before += np.searchsorted(part.buckets, buckets) * (part.nbytes / len(part))
    edges = np.searchsorted(bytes_before, np.arange(0, bytes_before[-1], RUN_BYTES), "right") - 1
    return list(pairwise([*np.unique(edges).tolist(), len(buckets) - 1])), int(bytes_before[-1])


def _on_runs(
    step: Step, files: Sequence[str], dtype: np.dtype, whole: bool, runs: Iterator[tuple[int, int]]
) -> Iterable[PackedRows]:
    parts = [_read(file, dtype) for file in files]

    def shares(run: tuple[int, int]) -> list[PackedRows]:
        slices = (part.slice(*np.searchsorted(part.buckets, np.array(run, np.int32)).tolist()) for part in parts)
        return list(filter(len, slices))

    return step(
        (concat_packed(shares(run)) for run in runs) if whole else (part for run in runs for part in shares(run))
    )


def _task(
    step: Callable[[Iterator[T]], Iterable[PackedRows]], items: Sequence[T], folder: str, numbers: Iterable[int]
) -> Iterator[str]:
    yield write_parts(step(items[number] for number in numbers), folder)
