"""The training loop: epochs, validation, early stopping, and when to write a checkpoint."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import jax
import numpy as np

from tensorspan import bridge, models
from tensorspan.bridge.internal import EpochOrder
from tensorspan.models.internal import PyTree, Rate, StepInputs, change_rates

from .._artifacts.run import flat_scores
from .._assembly.inputs import Arrays
from .._assembly.targets.target import Monitor, Scores
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.settings import Train
from .checkpoints import Checkpoints, Progress
from .prefetch import prefetch_batches
from .process_group import ProcessGroup
from .signals import deferred_signals
from .step_tracker import StepTracker, diverged

# Beyond this many rows, an epoch reads only a few blocks at a time, so the data may be larger than the local disk.
BLOCKS_FROM_ROWS = 1 << 24
BLOCK_ROWS = 1 << 20
BLOCKS = 8

# The default batch gives a lane at least this many rows, if they serve as batch-norm statistics or as negatives.
LANE_ROWS = 32
CLOCK_STEPS = 32  # Several workers ask the first one's clock whether a checkpoint is due once in this many steps.


def batch_size_for(rows: int, settings: Train, rows_interact: bool, most: int = 4096) -> int:
    """Return the configured batch size, or else a power of two from 32 to `most` that leaves an epoch 128 steps.

    The default is raised if needed, to give each lane one row, or `LANE_ROWS` rows if `rows_interact`.
    """
    if settings.batch_size:
        return settings.batch_size
    power_of_two = 1 << (max(rows // 128, 1).bit_length() - 1)
    usual = min(max(power_of_two, 32), most)
    least = settings.lanes * (LANE_ROWS if rows_interact else 1)
    return max(usual, least)


@dataclass
class Loop:
    """The training loop that `train` and `fit` share.

    `validate` computes the metrics of some weights, and `monitor` names the one that picks the best epoch. If `stripes`
    equals the number of lanes, each worker reads only its own part of `dataset`, which suits rows that are stored in
    random order.
    """

    trainer: models.Trainer
    dataset: bridge.Dataset
    batch_size: int
    stripes: int
    to_batch: Callable[[Arrays, int], Arrays]  # makes a batch from stored rows and the step's number
    validate: Callable[[PyTree], Scores] | None
    monitor: Monitor
    settings: Train
    checkpoints: Checkpoints
    team: ProcessGroup
    console: Console
    stops: StopRule | None = None  # called only on the first worker
    epoch_name: str = "epoch"  # what printed lines call an epoch
    _compiled: bool = field(default=False, init=False)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def run(self, start: Callable[[], models.TrainState]) -> tuple[models.TrainState, Progress]:
        """Train from the newest checkpoint, or else from `start()`. Return the best epoch's state, and the progress."""
        state, progress = self.checkpoints.resume(self.trainer) or (start(), Progress(stripes=self.stripes))
        if progress.steps:
            self.console.say(f"resuming after step {progress.steps:,}")
        if self.settings.plateau_factor and not _has_rate(state):
            raise JobError("plateau_factor needs an optimizer from models.optimizer, whose rate can be changed.")

        # One of several workers can't write a checkpoint alone, so there a signal just ends the process.
        with deferred_signals(enabled=self.team.size == 1) as signals:
            while not signals and not self._is_stopped(progress) and not self._finished(progress):
                state = self._train_epoch(state, progress, signals)
                if progress.batch == self.steps_per_epoch and not signals:
                    state = self._end_epoch(state, progress)
                self.checkpoints.save(self.trainer, state, progress)
            if signals:
                self.console.say(f"saved after step {progress.steps:,}; --resume goes on from there")
        if signals:  # The signal was delivered, and the caller's handler let the process live.
            raise KeyboardInterrupt

        if progress.best_steps == progress.steps:
            return state, progress
        self.console.say(f"keeping the weights of epoch {progress.best_epoch}")
        del state  # Free this state first, so that memory never holds two.
        return self.checkpoints.load(self.trainer, progress.best_steps), progress

    def _is_stopped(self, progress: Progress) -> bool:
        """Call the callbacks at the end of an epoch, and return whether one asks to stop.

        This happens after the epoch is saved, so an error in a callback loses nothing, and again on resuming there.
        """
        if self.stops is None or progress.batch or not progress.history:
            return False
        self.console.clear()
        epoch = progress.history[-1] | {"steps": progress.steps, "best": progress.best_epoch == progress.epochs}
        is_stopped = self.team.first(self.team.rank == 0 and self.stops(epoch))
        if is_stopped:
            self.console.say(f"a callback stopped the run after epoch {progress.epochs}")
        return is_stopped

    def _finished(self, progress: Progress) -> bool:
        epochs_since_best = progress.epochs - progress.best_epoch
        out_of_patience = 0 < self.settings.patience <= epochs_since_best
        return progress.epochs >= self.settings.epochs or out_of_patience

    def _train_epoch(self, state: models.TrainState, progress: Progress, signals: list[int]) -> models.TrainState:
        """Train for the rest of the current epoch, or until a signal arrives."""
        title = self._title(progress.epochs + 1)

        def show(loss: float) -> None:
            self.console.progress(title, progress.batch, self.steps_per_epoch, f"loss {loss:.4f}")

        tracker = StepTracker(progress, show)
        last_saved = time.perf_counter()
        with contextlib.closing(self._step_inputs(progress)) as batches:
            for inputs in batches:
                if self._compiled:
                    tracker.note_input()
                state, loss = self.trainer.step(state, inputs)
                tracker.add(loss, timed=self._compiled)
                self._compiled = True
                if signals:
                    break
                # `progress` is one step behind here. The last step needs no checkpoint, since `run` saves one.
                if self._is_due(progress.steps + 1, last_saved) and progress.batch + 1 < self.steps_per_epoch:
                    with tracker.paused():
                        self.checkpoints.save(self.trainer, state, progress)
                    last_saved = time.perf_counter()
            tracker.settle()
        return state

    def _step_inputs(self, progress: Progress) -> Generator[StepInputs, None, None]:
        """Prefetch the inputs of the current epoch's remaining steps, in that epoch's shuffled order."""
        blocks = max(BLOCKS // progress.stripes, 2)  # in each stripe
        block_size = BLOCK_ROWS * BLOCKS // (blocks * progress.stripes)
        order = EpochOrder(
            len(self.dataset),
            self.batch_size,
            seed=self.settings.seed,
            epoch=progress.epochs,
            shard=self.team.shard,
            block_size=block_size if len(self.dataset) > BLOCKS_FROM_ROWS else None,
            blocks=blocks,
            stripes=progress.stripes,
        )
        earlier_steps = progress.steps - progress.batch

        def inputs(stored: Arrays, number: int) -> StepInputs:
            return self.trainer.prepare(self.to_batch(stored, earlier_steps + number))

        return prefetch_batches(self.dataset, order, progress.batch, inputs)

    def _is_due(self, steps: int, last_saved: float) -> bool:
        """Return whether a checkpoint is due. All workers get the same answer."""
        if self.settings.checkpoint_steps and steps % self.settings.checkpoint_steps == 0:
            return True
        if self.team.size > 1 and steps % CLOCK_STEPS:
            return False
        return self.team.first(time.perf_counter() - last_saved >= self.settings.checkpoint_seconds)

    def _end_epoch(self, state: models.TrainState, progress: Progress) -> models.TrainState:
        """Validate, record the epoch in `progress`, and cut the learning rate if the metric has reached a plateau."""
        epoch = progress.epochs + 1
        scores = self.team.first(self.validate(state.params)) if self.validate else {}
        shown = flat_scores(scores) | ({self.monitor.metric: self.monitor.value(scores)} if scores else {})
        if not all(map(math.isfinite, shown.values())):
            raise diverged(f"on the validation rows after epoch {epoch}")
        train_loss = progress.loss_sum / progress.batch
        progress.history.append({"epoch": epoch, "train_loss": train_loss, "valid": scores})
        progress.batch = 0
        progress.loss_sum = 0.0
        self._update_best(progress, scores)

        epochs_since_best = epoch - progress.best_epoch
        line = f"{self._title(epoch)}  train loss {train_loss:.4f}"
        for metric in dict.fromkeys([self.monitor.metric, "logloss", "auc", "accuracy"]):
            if metric in shown:
                line += f"  valid {metric} {shown[metric]:.4f}"
        if (
            self.settings.plateau_factor
            and epochs_since_best
            and epochs_since_best % self.settings.plateau_patience == 0
        ):
            self.console.say(f"{line}  rate cut")
            return self._with_rate_cut(state, np.float32(self.settings.plateau_factor))
        self.console.say(f"{line}  best" if scores and not epochs_since_best else line)
        return state

    def _update_best(self, progress: Progress, scores: Scores) -> None:
        """Record the latest epoch as the best if its score has improved, or if there is no validation."""
        if scores:
            score = self.monitor.cost(scores)
            if progress.best_score is not None and score >= progress.best_score:
                return
            progress.best_score = score
        progress.best_epoch = progress.epochs
        progress.best_steps = progress.steps

    def _with_rate_cut(self, state: models.TrainState, factor: np.float32) -> models.TrainState:
        slower = change_rates(state.optimizer, lambda rate: Rate(rate.steps, np.asarray(rate.scale) * factor))
        return self.trainer.place(state._replace(optimizer=slower))

    def _title(self, epoch: int) -> str:
        return f"{self.epoch_name} {epoch}/{self.settings.epochs}"


def _has_rate(state: models.TrainState) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, Rate))
    return any(isinstance(part, Rate) for part in parts)
