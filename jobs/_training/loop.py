"""The training loop: epochs, validation, early stopping, and when to write a checkpoint."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from tensorspan import bridge, models
from tensorspan.models.internal import PyTree, Rate, StepInputs, change_rates, on_host

from .._assembly.inputs import Arrays
from .._assembly.targets.target import Monitor, Scores
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import Train
from .checkpoints import Checkpoints, Progress
from .signals import deferred_signals
from .tally import Tally, diverged
from .team import Team

# Past this many rows, an epoch holds only a few blocks at a time, so the data may be larger than the disk.
BLOCKS_FROM_ROWS = 1 << 24
BLOCK_ROWS = 1 << 20
BLOCKS = 8

LANE_ROWS = 32  # the least by default, where a lane's rows are each other's statistics or negatives
EVALUATION_ROWS = 4096
RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 60
CLOCK_STEPS = 32  # how often several workers ask the first one's clock whether a checkpoint is due


def batch_size_for(rows: int, settings: Train, rows_interact: bool) -> int:
    """Unless it is given, a power of two from 32 to 4,096 that leaves an epoch 128 steps."""
    if settings.batch_size:
        return settings.batch_size
    power_of_two = 1 << (max(rows // 128, 1).bit_length() - 1)
    usual = min(max(power_of_two, 32), 4096)
    least = settings.lanes * (LANE_ROWS if rows_interact else 1)
    return max(usual, least)


def for_each_row(function: Callable[[Arrays], Arrays], dataset: bridge.Dataset, team: Team, console: Console) -> Arrays:
    """`function`'s arrays for all rows, in order, from batches of one shape that the team shares out."""
    total = math.ceil(len(dataset) / EVALUATION_ROWS)
    results = []
    for batch in dataset.batches(EVALUATION_ROWS, shard=team.shard, last="pad"):
        results.append(function(batch))
        console.progress("evaluating", len(results), total)
    joined = {}
    for key in results[0]:
        by_worker = team.join(np.stack([result[key] for result in results]))  # (workers, batches, rows, ...)
        in_order = by_worker.swapaxes(0, 1).reshape(-1, *by_worker.shape[3:])
        joined[key] = in_order[: len(dataset)]
    return joined


@dataclass
class Loop:
    """`validate` gives the metrics of some weights, among which `monitor` picks the best epoch."""

    trainer: models.Trainer
    dataset: bridge.Dataset
    batch_size: int
    to_batch: Callable[[Arrays], Arrays]
    validate: Callable[[PyTree], Scores] | None
    monitor: Monitor
    settings: Train
    checkpoints: Checkpoints
    team: Team
    console: Console
    _compiled: bool = field(default=False, init=False)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def run(self, start: Callable[[], models.TrainState]) -> tuple[models.TrainState, Progress]:
        """Go on from the newest checkpoint, or from `start()`. Returns the best epoch's state."""
        state, progress = self._resumed() or (start(), Progress())
        if self.team.first(progress.steps) != progress.steps:
            raise JobError(f"the workers see different files in {self.checkpoints.folder.shown}. Try --resume again.")
        if self.settings.plateau_factor and not _has_rate(state):
            raise JobError("plateau_factor needs an optimizer from models.optimizer, whose rate can be changed.")

        # One of several workers can't stop for a checkpoint alone, so it just ends.
        with deferred_signals(enabled=self.team.size == 1) as signals:
            while not self._finished(progress) and not signals:
                state = self._train_epoch(state, progress, signals)
                if progress.batch == self.steps_per_epoch and not signals:
                    state = self._end_epoch(state, progress)
                self._save(state, progress)
            if signals:
                self.console.say(f"saved after step {progress.steps:,}; --resume goes on from there")
        if signals:  # the caller's own handler let the process live
            raise KeyboardInterrupt

        if progress.best_steps == progress.steps:
            return state, progress
        self.console.say(f"keeping the weights of epoch {progress.best_epoch}")
        del state  # so that memory never holds both
        with on_host():
            best = models.from_bytes(self.trainer.shapes, self.checkpoints.read(progress.best_steps))
        return self.trainer.place(best), progress

    def _resumed(self) -> tuple[models.TrainState, Progress] | None:
        with on_host():
            found = self.checkpoints.resume(self.trainer.shapes, self.console)
        if found is None:
            return None
        state, progress = found
        self.console.say(f"resuming after step {progress.steps:,}")
        return self.trainer.place(state), progress

    def _save(self, state: models.TrainState, progress: Progress) -> None:
        whole = self.trainer.collect(state)
        if self.team.rank == 0:
            self._write_checkpoint(whole, progress)
        self.team.first(None)  # the others wait

    def _write_checkpoint(self, state: models.TrainState, progress: Progress) -> None:
        for attempt in range(self.settings.restarts):
            try:
                return self.checkpoints.save(state, progress)
            except bridge.DatasetError as error:
                self.console.warn(f"{error} Trying again.")
                time.sleep(min(RETRY_SECONDS * 4**attempt, LONGEST_RETRY_SECONDS))
        self.checkpoints.save(state, progress)

    def _finished(self, progress: Progress) -> bool:
        stalled = progress.epochs - progress.best_epoch
        out_of_patience = 0 < self.settings.patience <= stalled
        return progress.epochs >= self.settings.epochs or out_of_patience

    def _train_epoch(self, state: models.TrainState, progress: Progress, signals: list[int]) -> models.TrainState:
        """The rest of the current epoch, or up to a signal."""
        title = self._title(progress.epochs + 1)

        def show(loss: float) -> None:
            self.console.progress(title, progress.batch, self.steps_per_epoch, f"loss {loss:.4f}")

        tally = Tally(progress, show)
        last_saved = time.perf_counter()
        with contextlib.closing(bridge.prefetch(self._step_inputs(progress.epochs, progress.batch))) as ahead:
            for inputs in ahead:
                if self._compiled:
                    tally.note_input()
                state, loss = self.trainer.step(state, inputs)
                tally.add(loss, timed=self._compiled)
                self._compiled = True
                if signals:
                    break
                # The tally is one step behind, and the end of an epoch is saved anyway.
                if self._is_due(progress.steps + 1, last_saved) and progress.batch + 1 < self.steps_per_epoch:
                    with tally.paused():
                        self._save(state, progress)
                    last_saved = time.perf_counter()
            tally.settle()
        return state

    def _step_inputs(self, epoch: int, first_batch: int) -> Iterator[StepInputs]:
        in_blocks = len(self.dataset) > BLOCKS_FROM_ROWS
        batches = self.dataset.batches(
            self.batch_size,
            seed=self.settings.seed,
            epoch=epoch,
            start=first_batch,
            shard=self.team.shard,
            last="pad",
            prefetch=0,
            block_size=BLOCK_ROWS if in_blocks else None,
            blocks=BLOCKS,
        )
        return (self.trainer.prepare(self.to_batch(batch)) for batch in batches)

    def _is_due(self, steps: int, last_saved: float) -> bool:
        """Whether a checkpoint is. All workers get the same answer."""
        if self.settings.checkpoint_steps and steps % self.settings.checkpoint_steps == 0:
            return True
        if self.team.size > 1 and steps % CLOCK_STEPS:
            return False
        return self.team.first(time.perf_counter() - last_saved >= self.settings.checkpoint_seconds)

    def _end_epoch(self, state: models.TrainState, progress: Progress) -> models.TrainState:
        epoch = progress.epochs + 1
        scores = self.team.first(self.validate(state.params)) if self.validate else {}
        if not all(map(math.isfinite, scores.values())):
            raise diverged(f"on the validation rows after epoch {epoch}")
        train_loss = progress.loss_sum / progress.batch
        progress.history.append({"epoch": epoch, "train_loss": train_loss, "valid": scores})
        progress.batch = 0
        progress.loss_sum = 0.0
        self._update_best(progress, scores)

        stalled = epoch - progress.best_epoch
        line = f"{self._title(epoch)}  train loss {train_loss:.4f}"
        for metric in dict.fromkeys([self.monitor.metric, "logloss", "auc"]):
            if metric in scores:
                line += f"  valid {metric} {scores[metric]:.4f}"
        if self.settings.plateau_factor and stalled and stalled % self.settings.plateau_patience == 0:
            self.console.say(f"{line}  rate cut")
            return self._with_rate_cut(state, np.float32(self.settings.plateau_factor))
        self.console.say(f"{line}  best" if scores and not stalled else line)
        return state

    def _update_best(self, progress: Progress, scores: Scores) -> None:
        """Without scores, the latest epoch is the best."""
        if scores:
            score = scores[self.monitor.metric]
            if self.monitor.best == "highest":
                score = -score
            if progress.best_score is not None and score >= progress.best_score:
                return
            progress.best_score = score
        progress.best_epoch = progress.epochs
        progress.best_steps = progress.steps

    def _with_rate_cut(self, state: models.TrainState, factor: np.float32) -> models.TrainState:
        slower = change_rates(state.optimizer, lambda rate: Rate(rate.steps, np.asarray(rate.scale) * factor))
        return self.trainer.place(state._replace(optimizer=slower))

    def _title(self, epoch: int) -> str:
        return f"epoch {epoch}/{self.settings.epochs}"


def _has_rate(state: models.TrainState) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, Rate))
    return any(isinstance(part, Rate) for part in parts)
