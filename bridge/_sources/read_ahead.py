"""Read several streams of batches at once in threads, and yield their batches in order."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from .route import BatchStream

LEAST_WAITING = 2  # The stream being consumed may buffer this many batches even over the budget.


class _Stream:
    def __init__(self) -> None:
        self.ready: deque[tuple[pa.RecordBatch, int]] = deque()  # each batch with its size in bytes
        self.finished = False


def read_ahead(streams: Iterable[Callable[[], Iterator[pa.RecordBatch]]], threads: int, budget: int) -> BatchStream:
    """Yield the batches of each stream in turn, while threads read ahead by at most about `budget` bytes.

    Each item of `streams` is a function that starts a stream. An error is raised at the position where it occurred.
    """
    state = _ReadAhead(budget)
    with ThreadPoolExecutor(threads, "tensorspan-scan") as pool, contextlib.closing(state):
        for start in streams:
            state.add(pool, start)
            if len(state.started) > 2 * threads:
                yield from state.drain_first()
        while state.started:
            yield from state.drain_first()


class _ReadAhead:
    def __init__(self, budget: int) -> None:
        self.started: deque[tuple[_Stream, Future[None]]] = deque()
        self._room = budget
        self._closed = False
        self._changed = threading.Condition()

    def add(self, pool: ThreadPoolExecutor, start: Callable[[], Iterator[pa.RecordBatch]]) -> None:
        stream = _Stream()
        with self._changed:
            self.started.append((stream, pool.submit(self._fill, stream, start)))

    def drain_first(self) -> Iterator[pa.RecordBatch]:
        """Yield the oldest stream's batches as they arrive, and then raise its error if it failed."""
        stream, filling = self.started[0]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: stream.ready or stream.finished)
                self._changed.notify_all()
                if not stream.ready:
                    self.started.popleft()
                    break
                batch, size = stream.ready.popleft()
                self._room += size
            yield batch
        filling.result()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _fill(self, stream: _Stream, start: Callable[[], Iterator[pa.RecordBatch]]) -> None:
        """Read one stream into its buffer in a pool thread, and pause while the budget is used up."""

        def may_go_on() -> bool:
            is_awaited = self.started[0][0] is stream and len(stream.ready) < LEAST_WAITING
            return self._closed or self._room > 0 or is_awaited

        try:
            for batch in () if self._closed else start():
                size = batch.get_total_buffer_size()
                with self._changed:
                    stream.ready.append((batch, size))
                    self._room -= size
                    self._changed.notify_all()
                    self._changed.wait_for(may_go_on)
                    if self._closed:
                        return
        finally:
            with self._changed:
                stream.finished = True
                self._changed.notify_all()
