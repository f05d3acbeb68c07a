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
        # Joining is impossible at interpreter exit, when the thread is already frozen, and when the garbage collector
        # runs this block inside the thread itself.
        while thread.is_alive() and not sys.is_finalizing() and thread is not threading.current_thread():
            if more and cancel:
                cancel()
            thread.join(0.2)
