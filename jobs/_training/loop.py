"""The training loop: epochs, validation, early stopping, and when to write a checkpoint."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import EpochOrder
from tensorspan.models.internal import Rate, StepInputs, averaged_params, change_rates, restarted_from_average

from .._artifacts.checkpoint_files import read_description, saved_steps
from .._artifacts.run import flat_scores
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .batches import read_batches
from .checkpoints import Checkpoints, Progress
from .hardware import devices_of, environment
from .job import TrainingJob
from .process_group import ProcessGroup
from .signals import deferred_signals
from .step_tracker import StepTracker, divergence_error

# Beyond this many rows, an epoch reads only a few blocks at a time, so the data may be larger than the local disk.
BLOCKS_FROM_ROWS = 1 << 24
BLOCK_ROWS = 1 << 20
BLOCKS = 8

CLOCK_STEPS = 32  # With several workers, the first one's clock is consulted only once in this many steps.


class Trained(NamedTuple):
    """The result of a training. `state` is that of the best epoch, with the averaged weights if there are any."""

    trainer: models.Trainer
    state: models.TrainState
    progress: Progress


def train_model(job: TrainingJob, folder: Folder, console: Console, should_stop: StopRule | None) -> Trained:
    """Train from the newest checkpoint in `folder`, or else from the job's initial state. Every worker calls this.

    `should_stop` is called after each epoch, and only on the first worker.
    """
    return _Loop(job, folder, console, should_stop).run()


def load_trained(job: TrainingJob, folder: Folder, console: Console) -> Trained:
    """Load what `train_model` returned in the workers from their checkpoints. The CPU stands in for their devices."""
    trainer = job.build_trainer(on_cpu=True)
    progress = Progress(**read_description(folder, max(saved_steps(folder)))["progress"])
    checkpoints = Checkpoints(folder, job.identity, job.settings, console)
    return Trained(trainer, restarted_from_average(checkpoints.load(trainer, progress.best_steps)), progress)


class _Loop:
    def __init__(self, job: TrainingJob, folder: Folder, console: Console, should_stop: StopRule | None) -> None:
        self.job = job
        self.settings = job.settings
        self.console = console
        self.should_stop = should_stop
        self.trainer = job.build_trainer()
        self.checkpoints = Checkpoints(folder, job.identity, job.settings, console)
        self.group = ProcessGroup()
        self.steps_per_epoch = math.ceil(len(job.dataset) / job.batch_size)
        self._is_compiled = False

    def run(self) -> Trained:
        if self.job.model_name:
            self._announce()
        state, progress = self._resume_or_start()
        if self.settings.plateau_factor and not _has_rate(state):
            raise JobError("plateau_factor needs an optimizer from models.optimizer, whose rate can be changed.")

        # One of several workers can't write a checkpoint alone, so there a signal just ends the process.
        with deferred_signals(enabled=self.group.size == 1) as signals:
            while not signals and not self._run_callbacks(progress) and not self._is_finished(progress):
                state = self._train_epoch(state, progress, signals)
                if progress.batch == self.steps_per_epoch and not signals:
                    state = self._end_epoch(state, progress)
                self.checkpoints.save(self.trainer, state, progress)
            if signals:
                self.console.say(f"saved after step {progress.steps:,}; --resume goes on from there")
        if signals:  # The signal was delivered, and the caller's handler let the process live.
            raise KeyboardInterrupt

        if progress.best_steps != progress.steps:
            self.console.say(f"keeping the weights of epoch {progress.best_epoch}")
            del state  # Free this state first, so that memory never holds two.
            state = self.checkpoints.load(self.trainer, progress.best_steps)
        return Trained(self.trainer, restarted_from_average(state), progress)

    def _announce(self) -> None:
        weights = sum(array.size for array in jax.tree.leaves(self.trainer.shapes.params))
        device = self.settings.device
        hardware = f"{len(devices_of(device))} x {environment(device)['device']}"
        if self.group.size > 1:
            hardware += f", in {self.group.size} workers"
        self.console.say(f"training {self.job.model_name}, {weights:,} weights, on {hardware}")

    def _resume_or_start(self) -> tuple[models.TrainState, Progress]:
        resumed = self.checkpoints.resume(self.trainer)
        if resumed is None:
            return self.job.initial_state(self.trainer), Progress(stripes=self.job.stripes)
        state, progress = resumed
        self.console.say(f"resuming after step {progress.steps:,}")
        return state, progress

    def _run_callbacks(self, progress: Progress) -> bool:
        """Call the callbacks at the end of an epoch, and return whether one asks to stop.

        This happens after the epoch is saved, so an error in a callback loses nothing, and again on resuming there.
        """
        if self.should_stop is None or progress.batch or not progress.history:
            return False
        self.console.clear()
        epoch = progress.history[-1] | {"steps": progress.steps, "best": progress.best_epoch == progress.epochs}
        is_stopped = self.group.first(self.group.rank == 0 and self.should_stop(epoch))
        if is_stopped:
            self.console.say(f"a callback stopped the run after epoch {progress.epochs}")
        return is_stopped

    def _is_finished(self, progress: Progress) -> bool:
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
                if self._is_compiled:
                    tracker.record_input_wait()
                state, loss = self.trainer.step(state, inputs)
                tracker.add(loss, timed=self._is_compiled)
                self._is_compiled = True
                if signals:
                    break
                # `progress` is one step behind here. The last step needs no checkpoint, since `run` saves one.
                if (
                    self._is_checkpoint_due(progress.steps + 1, last_saved)
                    and progress.batch + 1 < self.steps_per_epoch
                ):
                    with tracker.paused():
                        self.checkpoints.save(self.trainer, state, progress)
                    last_saved = time.perf_counter()
            tracker.wait_for_steps()
        return state

    def _step_inputs(self, progress: Progress) -> Generator[StepInputs, None, None]:
        """Prefetch the inputs of the current epoch's remaining steps, in that epoch's shuffled order."""
        blocks = max(BLOCKS // progress.stripes, 2)  # in each stripe
        block_size = BLOCK_ROWS * BLOCKS // (blocks * progress.stripes)
        order = EpochOrder(
            len(self.job.dataset),
            self.job.batch_size,
            seed=self.settings.seed,
            epoch=progress.epochs,
            shard=self.group.shard,
            block_size=block_size if len(self.job.dataset) > BLOCKS_FROM_ROWS else None,
            blocks=blocks,
            stripes=progress.stripes,
        )
        earlier_steps = progress.steps - progress.batch

        def inputs(batch: Arrays, number: int) -> StepInputs:
            if self.job.to_batch:
                batch = self.job.to_batch(batch, earlier_steps + number)
            return self.trainer.prepare(batch)

        return read_batches(self.job.dataset, order, progress.batch, inputs)

    def _is_checkpoint_due(self, steps: int, last_saved: float) -> bool:
        """Return whether a checkpoint is due. All workers get the same answer."""
        if self.settings.checkpoint_steps and steps % self.settings.checkpoint_steps == 0:
            return True
        if self.group.size > 1 and steps % CLOCK_STEPS:
            return False
        return self.group.first(time.perf_counter() - last_saved >= self.settings.checkpoint_seconds)

    def _end_epoch(self, state: models.TrainState, progress: Progress) -> models.TrainState:
        """Validate, record the epoch in `progress`, and cut the learning rate if the metric has reached a plateau."""
        epoch = progress.epochs + 1
        scores: Scores = {}
        shown = {}
        if self.job.validate:
            scores = self.group.first(self.job.validate(self.trainer, averaged_params(state), self.console))
            shown = flat_scores(scores) | {self.job.monitor.metric: self.job.monitor.value(scores)}
        if not all(map(math.isfinite, shown.values())):
            raise divergence_error(f"on the validation rows after epoch {epoch}")
        train_loss = progress.loss_sum / progress.batch
        progress.history.append({"epoch": epoch, "train_loss": train_loss, "valid": scores})
        progress.batch = 0
        progress.loss_sum = 0.0
        self._update_best(progress, scores)

        line = f"{self._title(epoch)}  train loss {train_loss:.4f}"
        for metric in dict.fromkeys([self.job.monitor.metric, "logloss", "auc", "accuracy"]):
            if metric in shown:
                line += f"  valid {metric} {shown[metric]:.4f}"
        epochs_since_best = epoch - progress.best_epoch
        is_plateau = epochs_since_best > 0 and epochs_since_best % self.settings.plateau_patience == 0
        if is_plateau and self.settings.plateau_factor:
            line += "  rate cut"
            state = self._with_rate_cut(state, np.float32(self.settings.plateau_factor))
        elif scores and epochs_since_best == 0:
            line += "  best"
        self.console.say(line)
        return state

    def _update_best(self, progress: Progress, scores: Scores) -> None:
        """Record the latest epoch as the best if its score has improved, or if there is no validation."""
        if scores:
            score = self.job.monitor.cost(scores)
            if progress.best_score is not None and score >= progress.best_score:
                return
            progress.best_score = score
        progress.best_epoch = progress.epochs
        progress.best_steps = progress.steps

    def _with_rate_cut(self, state: models.TrainState, factor: np.float32) -> models.TrainState:
        slower = change_rates(state.optimizer, lambda rate: Rate(rate.steps, np.asarray(rate.scale) * factor))
        return self.trainer.place(state._replace(optimizer=slower))

    def _title(self, epoch: int) -> str:
        return f"{self.job.epoch_name} {epoch}/{self.settings.epochs}"


def _has_rate(state: models.TrainState) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, Rate))
    return any(isinstance(part, Rate) for part in parts)
