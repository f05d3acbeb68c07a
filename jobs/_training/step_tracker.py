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
    """Record each step in `progress` one step late, so that the device has work while the host waits for a loss."""

    def __init__(self, progress: Progress, show: Callable[[float], None]) -> None:
        self._progress = progress
        self._show = show
        self._running: deque[jax.Array] = deque()  # the losses of steps that may still be running
        self._last_recorded_at = time.perf_counter()
        self._waiting_since = self._last_recorded_at

    def record_input_wait(self) -> None:
        """Note that the next input has arrived. If the device is idle, count the wait as time starved of input."""
        if all(loss.is_ready() for loss in self._running):  # type: ignore[attr-defined]
            self._progress.starved += time.perf_counter() - self._waiting_since

    def add(self, loss: jax.Array, timed: bool) -> None:
        """Add a step that was just dispatched. One that compiles is not `timed`, and stays out of the throughput."""
        self._running.append(loss)
        if not timed:
            loss.block_until_ready()
            self._last_recorded_at = time.perf_counter()
            self._progress.untimed += 1
        if len(self._running) > 1:
            self._record_oldest()
        self._waiting_since = time.perf_counter()

    def wait_for_steps(self) -> None:
        """Wait for all running steps, and record them."""
        while self._running:
            self._record_oldest()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Bring `progress` up to date, and leave the time of the block out of the throughput."""
        self.wait_for_steps()
        yield
        self._last_recorded_at = time.perf_counter()
        self._waiting_since = self._last_recorded_at

    def _record_oldest(self) -> None:
        """Wait for the oldest running step and record it. Raises `JobError` if its loss is not finite."""
        progress = self._progress
        loss = float(self._running.popleft())
        progress.steps += 1
        progress.batch += 1
        if not math.isfinite(loss):
            raise divergence_error(f"at step {progress.batch} of epoch {progress.epochs + 1}")
        now = time.perf_counter()
        progress.loss_sum += loss
        progress.seconds += now - self._last_recorded_at
        self._last_recorded_at = now
        self._show(loss)


def divergence_error(when: str) -> JobError:
    return JobError(
        f"the loss turned NaN or infinite {when}. Lower the learning_rate, set clip_norm, or scale any raw numeric "
        "feature with large values."
    )
