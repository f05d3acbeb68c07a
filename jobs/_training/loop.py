"""The training loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from tensorspan import bridge, models
from tensorspan.models._optim.optimizers import Rate, change_rates
from tensorspan.models._step.runtime import on_host

from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import Train
from .checkpoints import Checkpoints, Progress
from .signals import deferred_signals
from .team import Team

Batch = dict[str, np.ndarray]

# Past this many rows, an epoch holds only a few blocks at a time, so the data may be larger than the disk.
BLOCKS_FROM_ROWS, BLOCK_ROWS, BLOCKS = 1 << 24, 1 << 20, 8
EVALUATION_ROWS = 4096
LOSSES = ("loss", "logloss", "rmse", "mae")  # of other metrics, more is better
CLOCK_STEPS = 32  # how often several workers ask the first one's clock whether a checkpoint is due


def batch_size_for(rows: int, settings: Train, lane_rows: int = 1) -> int:
    """Unless given, a power of two from 32 to 4,096 that leaves an epoch 128 steps, and a lane `lane_rows` rows."""
    usual = min(max(1 << max(rows // 128, 1).bit_length() - 1, 32), 4096)
    return settings.batch_size or max(settings.lanes * lane_rows, usual)


def for_each_row(function: Callable[[Batch], Batch], dataset: bridge.Dataset, team: Team, console: Console) -> Batch:
    """`function`'s arrays for all rows, in order, from batches of one shape that the team shares out."""
    results, count = [], -(-len(dataset) // EVALUATION_ROWS)
    for batch in dataset.batches(EVALUATION_ROWS, shard=team.shard, last="pad"):
        results.append(function(batch))
        console.progress("evaluating", len(results), count)
    joined = {key: team.join(np.stack([result[key] for result in results])) for key in results[0]}
    return {key: x.swapaxes(0, 1).reshape(-1, *x.shape[3:])[: len(dataset)] for key, x in joined.items()}


@dataclass
class Loop:
    """`validate` gives the metrics of some weights, among which `monitor` picks the best epoch."""

    trainer: models.Trainer
    dataset: bridge.Dataset
    size: int
    to_batch: Callable[[Batch], Batch]
    validate: Callable[[Any], dict[str, Any]] | None
    monitor: str
    settings: Train
    checkpoints: Checkpoints
    team: Team
    console: Console
    _compiled: bool = field(default=False, init=False)

    @property
    def per_epoch(self) -> int:
        return -(-len(self.dataset) // self.size)

    def run(self, start: Callable[[], models.TrainState]) -> tuple[models.TrainState, Progress]:
        """Go on from the newest checkpoint, or from `start()`. Returns the best epoch's state."""
        state, progress = self._resumed() or (start(), Progress())
        if self.team.first(progress.steps) != progress.steps:
            raise JobError(f"the workers see different files in {self.checkpoints.folder.shown}. Try --resume again.")
        parts = jax.tree.leaves(state, lambda x: isinstance(x, Rate))
        if self.settings.plateau_factor and not any(isinstance(part, Rate) for part in parts):
            raise JobError("plateau_factor needs an optimizer from models.optimizer, whose rate can be changed.")
        del parts
        # One of several workers can't stop for a checkpoint alone, so it just ends.
        deferring = deferred_signals() if self.team.size == 1 else contextlib.nullcontext(list[int]())
        with deferring as signals:
            while not self._finished(progress) and not signals:
                state = self._train_epoch(state, progress, signals)
                if progress.batch == self.per_epoch and not signals:
                    state = self._end_epoch(state, progress)
                self._save(state, progress)
            if signals:
                self.console.say(f"saved after step {progress.steps:,}; --resume goes on from there")
        if signals:  # the caller's own handler let the process live
            raise KeyboardInterrupt
        if progress.best_steps != progress.steps:
            self.console.say(f"keeping the weights of epoch {progress.best_epoch}")
            del state
            with on_host():
                best = models.from_bytes(self.trainer.shapes, self.checkpoints.read(progress.best_steps))
            state = self.trainer.place(best)
        return state, progress

    def _resumed(self) -> tuple[models.TrainState, Progress] | None:
        with on_host():
            found = self.checkpoints.resume(self.trainer.shapes, self.console)
        if found is None:
            return None
        self.console.say(f"resuming after step {found[1].steps:,}")
        return self.trainer.place(found[0]), found[1]

    def _save(self, state: models.TrainState, progress: Progress) -> None:
        whole = self.trainer.collect(state)
        if self.team.rank == 0:
            self.checkpoints.save(whole, progress)
        self.team.first(None)

    def _finished(self, progress: Progress) -> bool:
        epochs = len(progress.history)
        return epochs >= self.settings.epochs or 0 < self.settings.patience <= epochs - progress.best_epoch

    def _train_epoch(self, state: models.TrainState, progress: Progress, signals: list[int]) -> models.TrainState:
        epoch, trainer = len(progress.history), self.trainer
        order: dict[str, Any] = {"seed": self.settings.seed, "epoch": epoch, "start": progress.batch}
        if len(self.dataset) > BLOCKS_FROM_ROWS:
            order |= {"block_size": BLOCK_ROWS, "blocks": BLOCKS}
        batches = self.dataset.batches(self.size, shard=self.team.shard, last="pad", prefetch=0, **order)
        saved = clock = asked = time.perf_counter()
        running: list[Any] = []  # waiting only for the step before keeps the device busy with this one

        def settle(leave: int) -> None:
            nonlocal clock
            while len(running) > leave:
                loss = float(running.pop(0))
                progress.steps, progress.batch = progress.steps + 1, progress.batch + 1
                if not math.isfinite(loss):
                    raise _diverged(f"at step {progress.batch} of epoch {epoch + 1}")
                before, clock = clock, time.perf_counter()
                progress.loss_sum, progress.seconds = progress.loss_sum + loss, progress.seconds + clock - before
                self.console.progress(self._title(epoch), progress.batch, self.per_epoch, f"loss {loss:.4f}")

        with contextlib.closing(bridge.prefetch(trainer.prepare(self.to_batch(batch)) for batch in batches)) as ahead:
            for inputs in ahead:
                if self._compiled and all(loss.is_ready() for loss in running):
                    progress.starved += time.perf_counter() - asked
                state, loss = trainer.step(state, inputs)
                running.append(loss)
                if not self._compiled:  # this step compiled, so it stays out of the rate
                    loss.block_until_ready()
                    self._compiled = True
                    clock, progress.untimed = time.perf_counter(), progress.untimed + 1
                settle(1)
                if signals:
                    break
                if self._due(progress.steps + 1, saved) and progress.batch + 1 < self.per_epoch:
                    settle(0)
                    self._save(state, progress)
                    saved = clock = time.perf_counter()
                asked = time.perf_counter()
            settle(0)
        return state

    def _due(self, steps: int, saved: float) -> bool:
        if self.settings.checkpoint_steps and steps % self.settings.checkpoint_steps == 0:
            return True
        asking = self.team.size == 1 or steps % CLOCK_STEPS == 0
        return asking and bool(self.team.first(time.perf_counter() - saved >= self.settings.checkpoint_seconds))

    def _end_epoch(self, state: models.TrainState, progress: Progress) -> models.TrainState:
        epoch, settings = len(progress.history) + 1, self.settings
        metrics = self.team.first(self.validate(state.params)) if self.validate else {}
        if not all(map(math.isfinite, metrics.values())):
            raise _diverged(f"on the validation rows after epoch {epoch}")
        progress.history.append({"epoch": epoch, "train_loss": progress.loss_sum / progress.batch, "valid": metrics})
        progress.batch, progress.loss_sum = 0, 0.0
        sign = 1 if self.monitor in LOSSES else -1
        if progress.best_score is None or sign * metrics[self.monitor] < progress.best_score:
            progress.best_epoch, progress.best_steps = epoch, progress.steps
            progress.best_score = sign * metrics[self.monitor] if metrics else None
        stalled = epoch - progress.best_epoch
        cut = settings.plateau_factor and stalled and stalled % settings.plateau_patience == 0
        keys = dict.fromkeys([self.monitor, "logloss", "auc"])
        shown = "".join(f"  valid {key} {metrics[key]:.4f}" for key in keys if key in metrics)
        note = "  rate cut" if cut else "  best" if metrics and not stalled else ""
        self.console.say(f"{self._title(epoch - 1)}  train loss {progress.history[-1]['train_loss']:.4f}{shown}{note}")
        if not cut:
            return state
        factor = np.float32(settings.plateau_factor)
        slower = change_rates(state.optimizer, lambda rate: Rate(rate.steps, np.asarray(rate.scale) * factor))
        return self.trainer.place(state._replace(optimizer=slower))

    def _title(self, finished: int) -> str:
        return f"epoch {finished + 1}/{self.settings.epochs}"


def _diverged(when: str) -> JobError:
    return JobError(
        f"the loss turned NaN or infinite {when}. Lower the learning_rate, set clip_norm, or scale any raw numeric "
        "feature with large values."
    )
