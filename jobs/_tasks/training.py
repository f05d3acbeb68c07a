"""Build a task's model, train it as `fit` trains a user's own, and write the run. This is the JAX half of a job."""

from __future__ import annotations

import dataclasses
import functools
import math

import equinox as eqx
import numpy as np

from tensorspan import bridge, models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import PyTree, Rate, change_rates, lazy_tables, restarted_from_average

from .._artifacts.prepared import Prepared, open_prepared
from .._artifacts.refit import refit_checkpoints
from .._artifacts.run import CHECKPOINTS, open_run
from .._assembly.inputs import Arrays, Inputs
from .._assembly.long_rows import check_long_rows
from .._assembly.metrics.metric import Scores
from .._assembly.model import build_loss, build_model
from .._assembly.optimizer import build_optimizer
from .._assembly.targets.target import StepContext, Target, map_training_sample
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.config import Config
from .._training.checkpoints import Checkpoints, Progress
from .._training.id_dropout import IdDropout
from .._training.job import InitialState, TrainingJob
from .._training.loop import train_model
from .._training.process_group import ProcessGroup
from .._training.results import WeightsFile, metrics_of, print_comparison, print_results, write_run, write_weights
from .._training.warm_start import warm_start_state
from .parent_state import parent_state
from .registry import task_of
from .task import ParentState, Task


def train_run(
    data_folder: Folder,
    folder: Folder,
    config: Config,
    parent_folder: Folder | None,
    console: Console,
    should_stop: StopRule | None,
) -> None:
    """Train on prepared data, evaluate, refit if the config asks, and write the run into `folder`.

    Every worker calls this. The config must have every default filled in. `parent_folder` has the run that a warm
    start begins from.
    """
    task = task_of(config)
    prepared = open_prepared(data_folder, config.train)
    _check_data(task, prepared, console)
    parent = parent_state(open_run(parent_folder), prepared, console) if parent_folder else None
    target = _fitted_target(task, prepared, parent)
    rows = prepared.sets["train"]

    def validate(trainer: models.Trainer, params: PyTree, console: Console) -> Scores:
        return task.evaluator(trainer, target, prepared, console).validate(params)

    initial_state = functools.partial(_initial_state, target, parent, task.warm_start_rate(prepared), console)
    job = _training_job(config, target, prepared, rows, initial_state)
    job = dataclasses.replace(job, validate=validate, model_name=config.model.name)
    trainer, best, progress = train_model(job, folder.child(CHECKPOINTS), console, should_stop)

    evaluator = task.evaluator(trainer, target, prepared, console)
    final_metrics = evaluator.final_metrics(best.params, progress.history[progress.best_epoch - 1]["valid"])
    weights = None if config.train.refit else write_weights(folder, trainer._deferred(best.params))
    del best  # Free this state first, so that memory never holds it together with the parent's.
    if parent:
        final_metrics |= evaluator.compare_with_parent(parent.target, initial_state(trainer).params, final_metrics)

    checkpoints = Checkpoints(folder.child(CHECKPOINTS), job.identity, config.train, console)
    refit_progress = None
    if weights is None:
        weights, refit_progress = _refit(task, target, prepared, folder, checkpoints, progress, console)
    if ProcessGroup().rank != 0:
        return
    metrics = metrics_of(progress, len(rows), final_metrics, weights, refit_progress)
    task_files = task.own_files(prepared, parent)
    write_run(folder, prepared, target, progress.best_steps, weights, metrics, task_files)
    checkpoints.keep_only({progress.best_steps})  # --init-from starts from this checkpoint, or from the refit's.
    print_results(folder, metrics, console)
    if parent:
        print_comparison(parent.run, target.monitor, metrics, console)


def _check_data(task: Task, prepared: Prepared, console: Console) -> None:
    check_long_rows(prepared, console)
    if task.config.train.refit and not task.can_refit(prepared):
        raise JobError(
            f"{prepared.folder.shown} has no rows for a refit. Prepare it again, or set refit = false under [train]."
        )


def _fitted_target(task: Task, prepared: Prepared, parent: ParentState | None) -> Target:
    """Build the task's target, and fit what it takes from the training rows, such as its link."""
    rows = prepared.sets["train"]
    target = task.target_class(task.config, Inputs(prepared.transform), prepared.record)
    target.open_sets(prepared.sets.__getitem__)
    target.scale_weights(rows)
    sample_labels = functools.partial(map_training_sample, rows, lambda stored: stored["label"])
    target.start(rows, sample_labels, parent.target if parent else None)
    return target


def _training_job(
    config: Config,
    target: Target,
    prepared: Prepared,
    rows: bridge.Dataset,
    initial_state: InitialState,
    earlier_steps: int = 0,
) -> TrainingJob:
    """Describe a training on `rows`, without validation. Its random draws continue from step `earlier_steps`."""
    settings = config.train
    assert settings.batch_size is not None
    group = ProcessGroup()
    lanes_per_worker = settings.lanes // group.size
    own_lanes = range(group.rank * lanes_per_worker, (group.rank + 1) * lanes_per_worker)
    id_dropout = IdDropout(
        target.inputs, prepared.record.gaps, settings.unknown_share, settings.seed, group.rank, target.never_replaced
    )

    def to_batch(stored: Arrays, step: int) -> Arrays:
        context = StepContext(earlier_steps + step, own_lanes)
        return id_dropout.apply(target.training_batch(stored, context), context.step)

    try:
        model_shapes = eqx.filter_eval_shape(build_model, target)  # This allocates no weights.
    except ValueError as error:
        raise JobError(str(error)) from None
    return TrainingJob(
        model=model_shapes,
        loss=build_loss(target),
        optimizer=build_optimizer(config.optimizer, settings.epochs, math.ceil(len(rows) / settings.batch_size)),
        dataset=rows,
        batch_size=settings.batch_size,
        settings=settings,
        monitor=target.monitor,
        initial_state=initial_state,
        frozen=config.optimizer.frozen,
        identity=prepared.identity,
        stripes=settings.lanes,
        to_batch=to_batch,
    )


def _initial_state(
    target: Target, parent: ParentState | None, rate_scale: float, console: Console, trainer: models.Trainer
) -> models.TrainState:
    """Return a new model's training state or, in a warm start, the parent's, whose weights get a scaled rate."""
    with lazy_tables():
        model = build_model(target)
    if parent is None:
        return trainer.init(model)
    checkpoints = Checkpoints(parent.checkpoints, {}, target.config.train, console)
    state = warm_start_state(
        parent.run, parent.target, checkpoints, parent.steps, trainer, model, target, 1 / rate_scale
    )
    state = restarted_from_average(state)
    restarted = change_rates(state.optimizer, lambda _: Rate(np.int32(0), np.float32(rate_scale)))
    return trainer.place(state._replace(optimizer=restarted))


def _refit(
    task: Task,
    target: Target,
    prepared: Prepared,
    folder: Folder,
    checkpoints: Checkpoints,
    progress: Progress,
    console: Console,
) -> tuple[WeightsFile, Progress]:
    """Train on all rows, from the best epoch of the main training's `checkpoints`, and write the weights."""

    def best_state(trainer: models.Trainer) -> models.TrainState:
        state = restarted_from_average(checkpoints.load(trainer, progress.best_steps))
        restarted = change_rates(state.optimizer, lambda rate: Rate(np.int32(0), rate.scale))
        return trainer.place(state._replace(optimizer=restarted))

    rows, target = task.refit_data(prepared, target)
    config = _refit_config(task, prepared, progress.best_epoch, len(rows))
    job = _training_job(config, target, prepared, rows, best_state, earlier_steps=progress.best_steps)
    job = dataclasses.replace(job, epoch_name="refit epoch")
    refit_folder = refit_checkpoints(folder, progress.best_steps)
    trainer, state, refit_progress = train_model(job, refit_folder, console, should_stop=None)
    if ProcessGroup().rank == 0:
        Checkpoints(refit_folder, job.identity, config.train, console).keep_only({refit_progress.steps})
    return write_weights(folder, trainer._deferred(state.params)), refit_progress


def _refit_config(task: Task, prepared: Prepared, best_epoch: int, rows: int) -> Config:
    """Return the config of a training that has no early stopping, no plateaus and no warm-up."""
    config = task.config
    assert config.train.batch_size is not None
    epochs = task.refit_epochs(prepared, best_epoch, steps_per_epoch=math.ceil(rows / config.train.batch_size))
    train = dataclasses.replace(config.train, epochs=epochs, patience=0, plateau_factor=None)
    return dataclasses.replace(config, train=train, optimizer=dataclasses.replace(config.optimizer, warmup_steps=0))
