"""Count an epoch's steps, losses and seconds, without making the device wait."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

import jax

from .._base.errors import JobError
from .checkpoints import Progress


class StepTracker:
    """It enters each step into `progress` one step late: waiting for the step before leaves the device this one."""

    def __init__(self, progress: Progress, show: Callable[[float], None]) -> None:
        self._progress = progress
        self._show = show
        self._running: deque[jax.Array] = deque()  # the losses of steps that the device may still be at
        self._last_entered = time.perf_counter()
        self._wanting_input_since = self._last_entered

    def note_input(self) -> None:
        """The next input has come. If the device is idle, it may have waited for that."""
        if all(loss.is_ready() for loss in self._running):  # type: ignore[attr-defined]
            self._progress.starved += time.perf_counter() - self._wanting_input_since

    def add(self, loss: jax.Array, timed: bool) -> None:
        """A step that compiles isn't `timed`, and so stays out of the rate."""
        self._running.append(loss)
        if not timed:
            loss.block_until_ready()
            self._last_entered = time.perf_counter()
            self._progress.untimed += 1
        if len(self._running) > 1:
            self._enter_oldest()
        self._wanting_input_since = time.perf_counter()

    def settle(self) -> None:
        while self._running:
            self._enter_oldest()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, `progress` is up to date, and time doesn't count."""
        self.settle()
        yield
        self._last_entered = time.perf_counter()
        self._wanting_input_since = self._last_entered

    def _enter_oldest(self) -> None:
        progress = self._progress
        loss = float(self._running.popleft())
        progress.steps += 1
        progress.batch += 1
        if not math.isfinite(loss):
            raise diverged(f"at step {progress.batch} of epoch {progress.epochs + 1}")
        now = time.perf_counter()
        progress.loss_sum += loss
        progress.seconds += now - self._last_entered
        self._last_entered = now
        self._show(loss)


def diverged(when: str) -> JobError:
    return JobError(
        f"the loss turned NaN or infinite {when}. Lower the learning_rate, set clip_norm, or scale any raw numeric "
        "feature with large values."
    )
