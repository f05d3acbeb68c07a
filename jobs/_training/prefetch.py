"""Read and prepare batches in background threads, ahead of the training step and in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tensorspan import bridge
from tensorspan.bridge.internal import BatchRows, EpochOrder

from .._assembly.inputs import Arrays

T = TypeVar("T")

MOST_THREADS = 4  # More would gain little: NumPy releases the GIL for most of a batch's work, but not for all.


def prefetch_batches(
    dataset: bridge.Dataset, order: EpochOrder, start: int, prepare: Callable[[Arrays, int], T]
) -> Generator[T, None, None]:
    """Yield `prepare(batch, number)` for each padded batch from number `start` on.

    An error in a thread is raised at the point where its batch would have been yielded.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MOST_THREADS)

    def ready(picked: BatchRows, number: int) -> T:
        return prepare(dataset._padded(picked, order.local), number)

    pool = ThreadPoolExecutor(threads, "tensorspan-feed")
    pending: deque[Future[T]] = deque()
    try:
        for number, picked in enumerate(order.batches(start, -(-order.size // order.batch_size)), start):
            pending.append(pool.submit(ready, picked, number))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
