"""Fetch an RDD's partitions in order, with a few Spark jobs that run ahead of the reader.

No task ever waits for the reader. One that did would hold a core that the reader's own next Spark job may need.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future

import pyarrow as pa

from .._base.errors import ConversionError
from .._base.ship import executor_errors
from .query import MOST_JOBS, JobThreads, Query

JOB_BYTES = 16 << 20  # Small partitions share a job up to this size, since each job has a fixed cost.
FIRST_TASKS = 4
SMALL_WIDTH = 16
MOST_PARTITIONS = 256
LIMITS = {
    "maxResultSize": "spark.driver.maxResultSize",
    "OversizedAllocation": "2 GiB for a batch of spark.sql.execution.arrow.maxRecordsPerBatch rows",
    "RowTooLarge": "2 GiB for one row",
    "OutOfMemory": "the JVM's memory",
}

# Runs a Spark job on some partitions to its end, and returns their messages.
Job = Callable[[range], Iterable[pa.Buffer]]


def messages_in_order(
    query: Query, threads: JobThreads, job: Job, partitions: int, *, cautious: bool = False, small: bool = False
) -> Generator[pa.Buffer, None, None]:
    """Yield the messages of all partitions in order, and size later jobs by the largest partition seen so far.

    With `cautious`, the first partition runs alone, for a reader that may need no other. `small` says that Spark
    estimates the result to be small.
    """
    cores = query.context.defaultParallelism
    heap = getattr(query.context._jvm, "java.lang.Runtime").getRuntime().maxMemory()
    running: deque[tuple[range, Future[Iterable[pa.Buffer]]]] = deque()
    per_job, most_running = _first_jobs(min(cores, FIRST_TASKS), cautious, query.read_whole, small)
    max_per_job = MOST_PARTITIONS
    started = 0
    largest_partition = 1
    while running or started < partitions:
        while started < partitions and len(running) < most_running:
            job_partitions = range(started, min(started + per_job, partitions))
            running.append((job_partitions, threads.submit(job, job_partitions)))
            started = job_partitions.stop
        job_partitions, future = running.popleft()
        try:
            messages = threads.result(future)
        except Exception as error:
            if len(job_partitions) == 1 or "maxResultSize" not in str(error):
                raise
            # Small partitions were followed by large ones. Start again from this job, with one partition per job.
            threads.stop()
            running.clear()
            started = job_partitions.start
            per_job = max_per_job = 1
            continue
        size = 0
        for message in messages:
            size += message.size
            yield message
        largest_partition = max(largest_partition, size // len(job_partitions))
        per_job = max(1, min(2 * per_job, JOB_BYTES // largest_partition, max_per_job))
        most_running = max(2, min(cores + 1, MOST_JOBS, heap // (4 * largest_partition * per_job)))


def _first_jobs(tasks: int, cautious: bool, read_whole: bool, small: bool) -> tuple[int, int]:
    """Return the partitions per job and the number of concurrent jobs to use until a partition's size is known.

    One job is cheaper than several, but gives no row until its slowest partition has finished.
    """
    if cautious:
        return 1, 1
    if not read_whole:
        return 1, tasks + 1
    return (SMALL_WIDTH, 1) if small else (tasks, 2)


@contextlib.contextmanager
def explain_limit_errors() -> Iterator[None]:
    """Raise executors' errors as their own types, and Spark's size limits as a `ConversionError` with advice."""
    try:
        with executor_errors():
            yield
    except Exception as error:
        for marker, setting in LIMITS.items():
            if marker in str(error):
                raise ConversionError(
                    f"Spark could not hand the rows to the driver within {setting}.\n"
                    "Change that setting, make the partitions smaller with df.repartition(n), or use "
                    "bridge.materialize, which sends no rows to the driver."
                ) from error
        raise
