"""Fetch an RDD's partitions in order, with a few Spark jobs that run ahead of the reader.

No task ever waits for the reader. One that did would hold a core that the reader's own next Spark job may need.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

import pyarrow as pa

from .._base.errors import ConversionError
from .._base.ship import executor_errors
from .query import MAX_JOBS, Query

JOB_BYTES = 16 << 20  # Small partitions share a job up to this size, since each job has a fixed cost.
MAX_FIRST_TASKS = 4
SMALL_RESULT_PARTITIONS = 16  # The first job of a result that is estimated to be small takes this many partitions.
MAX_PARTITIONS_PER_JOB = 256
LIMITS = {
    "maxResultSize": "spark.driver.maxResultSize",
    "OversizedAllocation": "2 GiB for a batch of spark.sql.execution.arrow.maxRecordsPerBatch rows",
    "RowTooLarge": "2 GiB for one row",
    "OutOfMemory": "the JVM's memory",
}

# Runs a Spark job on some partitions to its end, and returns their messages.
Job = Callable[[range], Iterable[pa.Buffer]]


def messages_in_order(
    query: Query, job: Job, partitions: int, *, has_limit: bool = False, is_small: bool = False
) -> Generator[pa.Buffer, None, None]:
    """Yield the messages of all partitions in order.

    `has_limit` says that the reader may need only the first partition, and `is_small` that Spark estimates the result
    to be small.
    """
    sizing = _JobSizing(query, has_limit, is_small)
    unread: deque[range] = deque()  # the partitions of each job that has started and has not been read

    def calls_from(start: int) -> Iterator[Callable[[], Iterable[pa.Buffer]]]:
        while start < partitions:
            job_partitions = range(start, min(start + sizing.partitions_per_job, partitions))
            unread.append(job_partitions)
            yield functools.partial(job, job_partitions)
            start = job_partitions.stop

    first_partition = 0
    while True:
        try:
            with contextlib.closing(query.run_jobs(calls_from(first_partition), lambda: sizing.concurrency)) as results:
                for messages in results:
                    size = 0
                    for message in messages:
                        size += message.size
                        yield message
                    sizing.update(size // len(unread.popleft()))
            return
        except Exception as error:
            if "maxResultSize" not in str(error) or len(unread[0]) == 1:
                raise
        # Small partitions were followed by large ones. Start again from the failed job, with one partition per job.
        first_partition = unread[0].start
        unread.clear()
        sizing.partitions_per_job = sizing.max_partitions_per_job = 1


class _JobSizing:
    """Chooses how many partitions a job takes, and how many jobs run at once, by the largest partition so far."""

    def __init__(self, query: Query, has_limit: bool, is_small: bool) -> None:
        self._cores = query.context.defaultParallelism
        self._heap_bytes = getattr(query.context._jvm, "java.lang.Runtime").getRuntime().maxMemory()
        self._largest_partition = 1
        self.max_partitions_per_job = MAX_PARTITIONS_PER_JOB
        tasks = min(self._cores, MAX_FIRST_TASKS)
        # One job is cheaper than several, but gives no row until its slowest partition has finished.
        if has_limit:
            self.partitions_per_job, self.concurrency = 1, 1
        elif not query.read_whole:  # Jobs start in any order, so with more jobs than cores the first might wait.
            self.partitions_per_job, self.concurrency = 1, tasks
        elif is_small:
            self.partitions_per_job, self.concurrency = SMALL_RESULT_PARTITIONS, 1
        else:
            self.partitions_per_job, self.concurrency = tasks, 2

    def update(self, partition_bytes: int) -> None:
        """Take account of a finished job, whose partitions had this average size."""
        self._largest_partition = max(self._largest_partition, partition_bytes)
        partitions_that_fit = JOB_BYTES // self._largest_partition
        self.partitions_per_job = max(
            1, min(2 * self.partitions_per_job, partitions_that_fit, self.max_partitions_per_job)
        )
        # Finished jobs wait in the driver's JVM, and may take a quarter of its heap.
        jobs_that_fit = self._heap_bytes // (4 * self._largest_partition * self.partitions_per_job)
        self.concurrency = max(2, min(self._cores + 1, MAX_JOBS, jobs_that_fit))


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
