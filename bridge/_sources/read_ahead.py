"""Several streams of batches, read at once in threads, and given in order."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from .route import BatchStream

LEAST_WAITING = 2  # batches that the stream being read may have ready, whatever the budget


class _Stream:
    def __init__(self) -> None:
        self.ready: deque[tuple[pa.RecordBatch, int]] = deque()  # with their bytes
        self.finished = False


def read_ahead(streams: Iterable[Callable[[], Iterator[pa.RecordBatch]]], threads: int, budget: int) -> BatchStream:
    """About `budget` bytes wait at most. An error comes where its batch would have."""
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
