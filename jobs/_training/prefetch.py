"""Read and prepare batches in several threads, ahead of the step and in order."""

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

MOST_THREADS = 4  # NumPy lets go of Python's lock for most of a batch, but not for all


def prefetch_batches(
    dataset: bridge.Dataset, order: EpochOrder, start: int, prepare: Callable[[Arrays, int], T]
) -> Generator[T, None, None]:
    """`prepare` of each padded batch and its number, from `start` on. An error arrives where its batch would have."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MOST_THREADS)

    def ready(picked: BatchRows, number: int) -> T:
        return prepare(dataset._padded(picked, order.local), number)

    pool = ThreadPoolExecutor(threads, "tensorspan-feed")
    ahead: deque[Future[T]] = deque()
    try:
        for number, picked in enumerate(order.batches(start, -(-order.size // order.batch_size)), start):
            ahead.append(pool.submit(ready, picked, number))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
