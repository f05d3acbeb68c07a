"""An RDD's partitions in order, from a few Spark jobs that run ahead of the reader.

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

JOB_BYTES = 16 << 20  # small partitions share a job up to this size, since a job has a cost of its own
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
    """With `cautious`, the first partition runs alone, for a reader that may need no other. `small` is a guess."""
    cores = query.context.defaultParallelism
    heap = getattr(query.context._jvm, "java.lang.Runtime").getRuntime().maxMemory()
    running: deque[tuple[range, Future[Iterable[pa.Buffer]]]] = deque()
    width, most_running = _first_jobs(min(cores, FIRST_TASKS), cautious, query.read_whole, small)
    widest = MOST_PARTITIONS
    started = 0
    largest_partition = 1
    while running or started < partitions:
        while started < partitions and len(running) < most_running:
            chosen = range(started, min(started + width, partitions))
            running.append((chosen, threads.submit(job, chosen)))
            started = chosen.stop
        chosen, future = running.popleft()
        try:
            messages = threads.result(future)
        except Exception as error:
            if len(chosen) == 1 or "maxResultSize" not in str(error):
                raise
            threads.stop()  # small partitions were followed by large ones
            running.clear()
            started = chosen.start
            width = widest = 1
            continue
        size = 0
        for message in messages:
            size += message.size
            yield message
        largest_partition = max(largest_partition, size // len(chosen))
        width = max(1, min(2 * width, JOB_BYTES // largest_partition, widest))
        most_running = max(2, min(cores + 1, MOST_JOBS, heap // (4 * largest_partition * width)))


def _first_jobs(tasks: int, cautious: bool, read_whole: bool, small: bool) -> tuple[int, int]:
    """The partitions in a job, and the jobs that run at once, until a partition's size is known.

    One job is cheaper than several, but gives no row before its slowest partition has ended.
    """
    if cautious:
        return 1, 1
    if not read_whole:
        return 1, tasks + 1
    return (SMALL_WIDTH, 1) if small else (tasks, 2)


@contextlib.contextmanager
def explain_limit_errors() -> Iterator[None]:
    """Raise executors' errors as themselves, and Spark's limits on the way to the driver with their fix."""
    try:
        with executor_errors():
            yield
    except Exception as error:
        for sign, setting in LIMITS.items():
            if sign in str(error):
                raise ConversionError(
                    f"Spark could not hand the rows to the driver within {setting}.\n"
                    "Change that setting, make the partitions smaller with df.repartition(n), or use "
                    "bridge.materialize, which sends no rows to the driver."
                ) from error
        raise
