"""Run an iterator ahead of its consumer, in a thread."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def prefetch(
    items: Iterable[T], depth: int = 2, *, cancel: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """Yield `items` in order, while a thread computes up to `depth` of them ahead.

    An error reaches the consumer where the item would have. When the consumer stops early, `cancel` is
    called, to wake a source that is waiting, and the thread closes the source and ends.

    Examples:
        >>> list(bridge.prefetch(number**2 for number in range(4)))
        [0, 1, 4, 9]
    """
    if depth < 1:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            with contextlib.ExitStack() as stack:
                source = iter(items)
                stack.callback(getattr(source, "close", lambda: None))
                while room.acquire() and not stopped.is_set():
                    ready.put((True, next(source)))
        except StopIteration:
            ready.put((False, None))
        except BaseException as error:
            ready.put((False, error))

    thread = threading.Thread(target=produce, name="tensorspan-prefetch", daemon=True)
    thread.start()
    more = True
    try:
        while True:
            more, item = ready.get()
            if not more:
                if item is not None:
                    raise item
                return
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        # At exit the thread is frozen already. The garbage collector may also run this inside the thread.
        while thread.is_alive() and not sys.is_finalizing() and thread is not threading.current_thread():
            if more and cancel:
                cancel()
            thread.join(0.2)
