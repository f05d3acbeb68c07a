"""Hold Ctrl-C and SIGTERM back until a checkpoint is written."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Record Ctrl-C and SIGTERM in the yielded list, and deliver the first when the block ends.

    A second signal is delivered at once.
    """
    received: list[int] = []
    previous_handlers = {}
    if enabled and threading.current_thread() is threading.main_thread():
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        previous_handlers = {
            number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)
        }

    def restore() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in previous_handlers:
        signal.signal(number, record)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
