"""The training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from tensorspan import bridge, models
from tensorspan.models._optimizers import Rate, change_rates

from ._checkpoints import Checkpoints, Progress
from ._config import Train
from ._console import Console
from ._errors import JobError

Batch = dict[str, np.ndarray]

# Past this many rows, an epoch holds only a few blocks at a time, so the data may be larger than the disk.
BLOCKS_FROM_ROWS, BLOCK_ROWS, BLOCKS = 1 << 24, 1 << 20, 8
EVALUATION_ROWS = 4096


def batch_size_for(rows: int, settings: Train) -> int:
    """Unless given, a power of two from 32 to 4,096 that leaves an epoch at least 128 steps."""
    return settings.batch_size or max(settings.lanes, min(max(1 << max(rows // 128, 1).bit_length() - 1, 32), 4096))


def shuffle_options(rows: int) -> dict[str, Any]:
    return {"block_size": BLOCK_ROWS, "blocks": BLOCKS} if rows > BLOCKS_FROM_ROWS else {}


def for_each_row(function: Callable[[Batch], Any], dataset: bridge.Dataset) -> np.ndarray:
    """`function`'s results for all rows, from batches of one shape."""
    return np.concatenate([np.asarray(function(b))[b["_valid"]] for b in dataset.batches(EVALUATION_ROWS, last="pad")])


@dataclass
class Loop:
    """`validate` gives the metrics of some weights, and `score` what is to be minimized among them."""

    trainer: models.Trainer
    dataset: bridge.Dataset
    to_batch: Callable[[Batch], Batch]
    validate: Callable[[Any], dict[str, Any]] | None
    score: Callable[[dict[str, Any]], float]
    settings: Train
    checkpoints: Checkpoints
    console: Console
    _compiled: bool = field(default=False, init=False)

    @property
    def size(self) -> int:
        return batch_size_for(len(self.dataset), self.settings)

    @property
    def per_epoch(self) -> int:
        return -(-len(self.dataset) // self.size)

    def run(self, like: Any, start: Callable[[], models.TrainState]) -> tuple[models.TrainState, Progress]:
        """Go on from the newest checkpoint, or from `start()`. Returns the best epoch's state, shaped `like`."""
        if resumed := self.checkpoints.resume(like, self.console):
            state, progress = self.trainer.place(resumed[0]), resumed[1]
            self.console.say(f"resuming after step {progress.steps:,}")
            del resumed
        else:
            state, progress = start(), Progress()
        if self.settings.plateau_factor and not any(
            isinstance(x, Rate) for x in jax.tree.leaves(state, lambda x: isinstance(x, Rate))
        ):
            raise JobError("plateau_factor needs an optimizer from models.optimizer, whose rate can be changed.")
        with _deferred_signals() as signals:
            while not self._finished(progress) and not signals:
                state = self._train_epoch(state, progress, signals)
                if progress.batch == self.per_epoch and not signals:
                    state = self._end_epoch(state, progress)
                self.checkpoints.save(state, progress)
            if signals:
                self.console.say(f"saved after step {progress.steps:,}; --resume goes on from there")
        if signals:  # the caller's own handler let the process live
            raise KeyboardInterrupt
        if progress.best_steps != progress.steps:
            self.console.say(f"keeping the weights of epoch {progress.best_epoch}")
            del state
            state = self.trainer.place(models.from_bytes(like, self.checkpoints.read(progress.best_steps)))
        return state, progress

    def _finished(self, progress: Progress) -> bool:
        epochs = len(progress.history)
        return epochs >= self.settings.epochs or 0 < self.settings.patience <= epochs - progress.best_epoch

    def _train_epoch(self, state: models.TrainState, progress: Progress, signals: list[int]) -> models.TrainState:
        epoch, settings, trainer = len(progress.history), self.settings, self.trainer
        order: dict[str, Any] = {"seed": settings.seed, "epoch": epoch, "start": progress.batch} | shuffle_options(
            len(self.dataset)
        )
        batches = self.dataset.batches(self.size, last="pad", prefetch=0, **order)
        ahead = bridge.prefetch(trainer.prepare(self.to_batch(batch)) for batch in batches)
        saved = clock = time.perf_counter()
        running: list[Any] = []  # waiting only for the step before keeps the device busy with this one
        with (
            contextlib.closing(ahead),
            self.console.steps(self._title(epoch), progress.batch, self.per_epoch) as show,
        ):

            def settle(leave: int) -> None:
                nonlocal clock
                while len(running) > leave:
                    loss = float(running.pop(0))
                    progress.steps, progress.batch = progress.steps + 1, progress.batch + 1
                    if not math.isfinite(loss):
                        raise _diverged(f"at step {progress.batch} of epoch {epoch + 1}")
                    progress.loss_sum += loss
                    progress.seconds, clock = (
                        progress.seconds + time.perf_counter() - clock,
                        time.perf_counter(),
                    )
                    show(loss)

            for inputs in ahead:
                state, loss = trainer.step(state, inputs)
                running.append(loss)
                if not self._compiled:  # this step compiled, so it stays out of the rate
                    loss.block_until_ready()
                    self._compiled = True
                    clock, progress.untimed = time.perf_counter(), progress.untimed + 1
                settle(1)
                if signals:
                    break
                by_steps = settings.checkpoint_steps and (progress.steps + 1) % settings.checkpoint_steps == 0
                if (
                    by_steps or time.perf_counter() - saved >= settings.checkpoint_seconds
                ) and progress.batch + 1 < self.per_epoch:
                    settle(0)
                    self.checkpoints.save(state, progress)
                    saved = time.perf_counter()
            settle(0)
        return state

    def _end_epoch(self, state: models.TrainState, progress: Progress) -> models.TrainState:
        epoch, settings = len(progress.history) + 1, self.settings
        metrics = self.validate(state.params) if self.validate else {}
        if not all(map(math.isfinite, metrics.values())):
            raise _diverged(f"on the validation rows after epoch {epoch}")
        progress.history.append({"epoch": epoch, "train_loss": progress.loss_sum / progress.batch, "valid": metrics})
        progress.batch, progress.loss_sum = 0, 0.0
        if progress.best_score is None or self.score(metrics) < progress.best_score:
            progress.best_epoch, progress.best_steps = epoch, progress.steps
            progress.best_score = self.score(metrics) if metrics else None
        stalled = epoch - progress.best_epoch
        cut = settings.plateau_factor and stalled and stalled % settings.plateau_patience == 0
        shown = "".join(f"  valid {key} {metrics[key]:.4f}" for key in ("loss", "logloss", "auc") if key in metrics)
        note = "  rate cut" if cut else "  best" if metrics and not stalled else ""
        self.console.say(f"{self._title(epoch - 1)}  train loss {progress.history[-1]['train_loss']:.4f}{shown}{note}")
        if not cut:
            return state
        return state._replace(
            optimizer=change_rates(
                state.optimizer, lambda rate: Rate(rate.steps, rate.scale * (settings.plateau_factor or 1))
            )
        )

    def _title(self, finished: int) -> str:
        return f"epoch {finished + 1}/{self.settings.epochs}"


def _diverged(when: str) -> JobError:
    return JobError(
        f"the loss turned NaN or infinite {when}. Lower the learning_rate, set clip_norm, or scale any raw numeric "
        "feature with large values."
    )


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, and deliver them after the block. A second one is delivered at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: handler for number in numbers if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, frame: Any) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
