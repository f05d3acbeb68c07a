"""Compute items in background threads, ahead of their consumer, and yield them in order.

`read_ahead` is the one mechanism. `prefetch` applies it to one iterator, and `map_ahead` to the calls of a function.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, TypeVar

S = TypeVar("S")
T = TypeVar("T")

MAX_MAP_THREADS = 4  # More would gain little: NumPy releases the GIL for most of a batch's work, but not for all.
MIN_BUFFERED_ITEMS = 2  # The stream being consumed may buffer this many items, even if later ones fill the buffer.
CANCEL_INTERVAL_SECONDS = 0.05


def prefetch(
    items: Iterable[T], depth: int = 2, *, cancel: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """Iterate over `items` while a background thread computes the next ones.

    An exception in `items` is raised to the consumer at the position where it occurred. If the consumer stops early,
    the thread closes the iterator and ends.

    Args:
        items: Any iterable, such as a stream of batches.
        depth: The largest number of items to compute ahead. With 0, no thread is started.
        cancel: A function that wakes `items` if it is blocked. When the consumer stops early, it is called repeatedly
            until the thread has ended.

    Returns:
        A generator of the same items, in the same order.

    Examples:
        >>> list(bridge.prefetch(number**2 for number in range(4)))
        [0, 1, 4, 9]
    """
    if depth < 1:
        yield from items
    else:
        yield from read_ahead([items], threads=1, capacity=depth, cancel=cancel)


def map_ahead(function: Callable[[S], T], items: Iterable[S]) -> Generator[T, None, None]:
    """Yield `function(item)` for each item in order, while a few threads compute the next results."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    calls = (map(function, [item]) for item in items)
    return read_ahead(calls, threads=min(cores, MAX_MAP_THREADS))


def read_ahead(
    streams: Iterable[Iterable[T]],
    *,
    threads: int,
    window: Callable[[], int] | None = None,
    capacity: float = math.inf,
    size_of: Callable[[T], int] = lambda item: 1,
    cancel: Callable[[], None] | None = None,
) -> Generator[T, None, None]:
    """Yield the items of one stream after another, like `itertools.chain`, while threads read several streams at once.

    A stream's exception is raised at the position where it occurred. When the generator ends or is closed, it closes
    the streams that were started, and waits for the threads.

    Args:
        streams: Lazy iterables, such as generators. Each is iterated in one background thread.
        threads: The largest number of threads.
        window: Returns how many streams may be in progress, from being queued until their last item is consumed. It is
            called again after each stream. By default that is enough to keep all threads busy.
        capacity: The threads pause while the items that wait for the consumer have this total size.
        size_of: Returns an item's size, in the unit of `capacity`.
        cancel: Wakes the streams that are blocked. It is called repeatedly while the generator waits for them to end.
    """
    remaining = iter(streams)
    reader = _Reader(threads, capacity, size_of)
    try:
        while True:
            limit = window() if window else 2 * threads + 1
            for items in itertools.islice(remaining, max(limit - len(reader.streams), 0)):
                reader.add(items)
            if not reader.streams:
                return
            yield from reader.consume_oldest()
    finally:
        reader.close(cancel)


class _Stream(Generic[T]):
    def __init__(self, items: Iterable[T]) -> None:
        self.items = items
        self.buffered: deque[tuple[T, int]] = deque()  # each item with its size
        self.finished = False
        self.error: BaseException | None = None


class _Reader(Generic[T]):
    """The threads and buffers of one `read_ahead`.

    The threads are daemons, unlike a `ThreadPoolExecutor`'s, so that a program can exit with a generator still open.
    """

    def __init__(self, max_threads: int, capacity: float, size_of: Callable[[T], int]) -> None:
        self.streams: deque[_Stream[T]] = deque()  # the streams in progress, oldest first
        self._unstarted: queue.SimpleQueue[_Stream[T] | None] = queue.SimpleQueue()  # None tells a thread to end.
        self._threads: list[threading.Thread] = []
        self._max_threads = max_threads
        self._size_of = size_of
        self._free = capacity
        self._min_buffered = min(MIN_BUFFERED_ITEMS, capacity)
        self._closed = False
        self._changed = threading.Condition()

    def add(self, items: Iterable[T]) -> None:
        stream = _Stream(items)
        self.streams.append(stream)
        self._unstarted.put(stream)
        if len(self._threads) < min(len(self.streams), self._max_threads):
            thread = threading.Thread(target=self._work, name="tensorspan-prefetch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def consume_oldest(self) -> Iterator[T]:
        """Yield the oldest stream's items as they arrive, and then raise its error if it failed."""
        stream = self.streams[0]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: stream.buffered or stream.finished)
                self._changed.notify_all()
                if not stream.buffered:
                    self.streams.popleft()
                    break
                item, size = stream.buffered.popleft()
                self._free += size
            yield item
        if stream.error is not None:
            raise stream.error

    def close(self, cancel: Callable[[], None] | None) -> None:
        # At interpreter exit the threads are frozen, and one of them may hold the lock.
        if sys.is_finalizing():
            return
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for _ in range(self._max_threads):
            self._unstarted.put(None)
        # The garbage collector may close the generator inside one of its own threads, which can't wait for itself.
        if threading.current_thread() in self._threads:
            return
        for thread in self._threads:
            while thread.is_alive():
                if cancel and not all(stream.finished for stream in self.streams):
                    cancel()
                thread.join(CANCEL_INTERVAL_SECONDS)

    def _work(self) -> None:
        for stream in iter(self._unstarted.get, None):
            try:
                if not self._closed:
                    self._fill(stream)
            except BaseException as error:
                stream.error = error
            with self._changed:
                stream.finished = True
                self._changed.notify_all()

    def _fill(self, stream: _Stream[T]) -> None:
        """Read a stream into its buffer, and pause whenever the capacity is used up."""

        def may_continue() -> bool:
            is_awaited = self.streams[0] is stream and len(stream.buffered) < self._min_buffered
            return self._closed or self._free > 0 or is_awaited

        items = iter(stream.items)
        with contextlib.ExitStack() as stack:
            if hasattr(items, "close"):
                stack.callback(items.close)
            for item in items:
                size = self._size_of(item)
                with self._changed:
                    stream.buffered.append((item, size))
                    self._free -= size
                    self._changed.notify_all()
                    self._changed.wait_for(may_continue)
                if self._closed:
                    return
