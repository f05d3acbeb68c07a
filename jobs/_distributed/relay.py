"""Pass messages between workers and the driver as files in the run's folder. A running task has no other channel."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from typing import Any

from tensorspan.bridge._base.storage import Folder

from .._base.console import Console
from .._base.epochs import Epoch, StopRule

STATUS = "status.json"
PAUSE_SECONDS = 0.5
ANSWER_SECONDS = 0.1
REWRITE_SECONDS = 1.25  # Google Cloud Storage allows one write a second to an object


class Relay(Console):
    """A worker's console, which forwards to the driver. All workers print the same, so only rank 0's output is sent."""

    def __init__(self, mailbox: Folder, rank: int) -> None:
        super().__init__(False)
        self._mailbox = mailbox
        self._rank = rank
        self._done = threading.Event()
        self._status: dict[str, Any] = {"lines": [], "progress": None}
        self._sender = threading.Thread(target=self._send, daemon=True)

    def __enter__(self) -> Relay:
        self._sender.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sender.join()

    def say(self, text: str) -> None:
        self._status = {"lines": [*self._status["lines"], ["say", text]], "progress": None}

    def warn(self, text: str) -> None:
        self._status = {"lines": [*self._status["lines"], ["warn", text]], "progress": None}

    def progress(self, title: str, done: int, total: int, note: str = "") -> None:
        self._status = self._status | {"progress": [title, done, total, note]}

    def should_stop(self, epoch: Epoch) -> bool:
        """Send an epoch's results to the driver, and wait for its callbacks to decide whether to stop."""
        self._status = self._status | {"epoch": epoch}
        name = _answer_name(epoch)
        while not self._mailbox.exists(name):
            time.sleep(ANSWER_SECONDS)
        return bool(json.loads(self._mailbox.read(name)))

    def report_fatal_error(self, message: str) -> None:
        """Report an error that a restart wouldn't fix."""
        self._mailbox.publish(f"error-{self._rank}", message.encode())

    def _send(self) -> None:
        """On rank 0, publish the status whenever it changes, until the relay is closed."""
        sent = None
        is_last = self._rank != 0
        while not is_last:
            is_last = self._done.wait(ANSWER_SECONDS)
            status = self._status
            if status is sent:
                continue
            with contextlib.suppress(OSError):  # the next round tries again
                self._mailbox.publish(STATUS, json.dumps(status).encode())
                sent = status
            if not is_last:
                time.sleep(REWRITE_SECONDS)


class Listener:
    """The driver's end of a `Relay`. `last_progress_at` is the time at which the workers last made progress."""

    def __init__(self, mailbox: Folder, console: Console, should_stop: StopRule | None = None) -> None:
        self._mailbox = mailbox
        self._console = console
        self._should_stop = should_stop
        self.last_progress_at = time.monotonic()
        self._status: dict[str, Any] = {"lines": [], "progress": None}

    def poll(self) -> None:
        """Show the workers' new output, and run the callbacks if an epoch has ended."""
        try:
            status = json.loads(self._mailbox.read(STATUS))
        except (OSError, ValueError):  # the status hasn't been written yet
            return
        if status == self._status:
            return
        for kind, text in status["lines"][len(self._status["lines"]) :]:
            if kind == "warn":
                self._console.warn(text)
            else:
                self._console.say(text)
        if status["progress"]:
            self._console.progress(*status["progress"])
        epoch = status.get("epoch")
        if self._should_stop and epoch and epoch != self._status.get("epoch"):
            self._console.clear()
            self._mailbox.publish(_answer_name(epoch), json.dumps(self._should_stop(epoch)).encode())
        self._status = status
        self.last_progress_at = time.monotonic()

    def fatal_error(self) -> str | None:
        """Return an error that a worker reported through `Relay.report_fatal_error`, if there is one."""
        names = sorted(entry.base_name for entry in self._mailbox.list() if entry.base_name.startswith("error-"))
        return self._mailbox.read(names[0]).decode() if names else None


def _answer_name(epoch: Epoch) -> str:
    return f"answer-{epoch['epoch']}"
