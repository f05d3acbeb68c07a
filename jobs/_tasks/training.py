"""Train a model on prepared data. This is the JAX half of a job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
import optax

from tensorspan import bridge, models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import Loss, Model, Rate, change_rates, lazy_tables, on_host

from .._artifacts.prepared import Prepared
from .._artifacts.refit import refit_checkpoints
from .._artifacts.run import CHECKPOINTS, StoredRun
from .._assembly.inputs import Arrays, Inputs
from .._assembly.long_rows import check_long_rows
from .._assembly.model import build_model
from .._assembly.optimizer import build_optimizer
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.target import StepContext, Target, map_training_sample
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.config import Config
from .._config.settings import Train
from .._training.checkpoints import Checkpoints, Progress
from .._training.evaluator import Evaluator
from .._training.event_evaluator import EventEvaluator
from .._training.hardware import devices_of, environment
from .._training.id_dropout import IdDropout
from .._training.loop import Loop
from .._training.process_group import ProcessGroup
from .._training.results import WeightsFile, metrics_of, print_comparison, print_results, write_run, write_weights
from .._training.warm_start import warm_start_state
from .downsampled import check_refit, refit_config, refit_rows
from .parent_state import ParentState, parent_state
from .refitted_rows import RefittedRows
from .registry import target_of


def trainer_for(
    model: Model,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    settings: Train,
    frozen: Sequence[str],
    shared: Mapping[str, str] | None = None,
) -> models.Trainer:
    can_shard = settings.embedding_updates != "dense" and not settings.embedding_l2
    return models.Trainer(
        model,
        loss,
        optimizer,
        lanes=settings.lanes,
        seed=settings.seed,
        embedding_updates=settings.embedding_updates,
        embedding_l2=settings.embedding_l2,
        precision=settings.precision,
        shard_tables=can_shard if settings.shard_tables is None else settings.shard_tables,
        frozen=frozen,
        shared=shared,
        devices=devices_of(settings.device),
    )


def train_run(
    prepared: Prepared,
    folder: Folder,
    config: Config,
    earlier: StoredRun | None,
    console: Console,
    stops: StopRule | None,
) -> None:
    """Train, evaluate, refit if the config asks, and write the run into `folder`. Every worker calls this.

    The config must have every default filled in.
    """
    check_long_rows(prepared, console)
    check_refit(prepared, config)
    group = ProcessGroup()
    training_rows = prepared.sets["train"]
    target = target_of(config)(config, Inputs(prepared.transform), prepared.record)
    origin = parent_state(earlier, prepared, console) if earlier else None
    parent = origin.target if origin else None
    target.scale_weights(training_rows)
    target.start(training_rows, lambda: map_training_sample(training_rows, lambda stored: stored["label"]), parent)
    checkpoints = Checkpoints(folder.child(CHECKPOINTS), prepared.identity, config.train, console)
    loop = _loop(prepared, training_rows, target, config, checkpoints, console)
    trainer = loop.trainer
    _announce(trainer, config, group, console)

    evaluator = _evaluator_for(trainer, target, prepared, group, console)
    loop = dataclasses.replace(loop, validate=evaluator.validate, stops=stops)
    best, progress = loop.run(lambda: _first_state(trainer, target, origin, console))
    final_metrics = evaluator.verdict(best.params, progress.history[progress.best_epoch - 1]["valid"])
    weights = None if config.train.refit else write_weights(folder, trainer._deferred(best.params), group.rank)
    del best  # Free this state first, so that memory never holds it together with the parent's.
    if parent is not None:
        final_metrics |= evaluator.against(parent, _first_state(trainer, target, origin, console).params, final_metrics)

    refit = None
    if weights is None:
        weights, refit = _refit(prepared, folder, target, checkpoints, progress, console)
    if group.rank != 0:
        return
    refitted = origin.refitted if origin else []
    if refit and not config.data.events:
        refitted = [*refitted, RefittedRows.of(prepared)]
    metrics = metrics_of(progress, len(training_rows), final_metrics, weights, refit)
    write_run(folder, prepared, target, progress.best_steps, weights, metrics, refitted)
    checkpoints.keep_only({progress.best_steps})  # --init-from starts from this checkpoint, or from the refit's.
    print_results(folder, metrics, console)
    if earlier is not None:
        print_comparison(earlier, target.monitor, metrics, console)


def _loop(
    prepared: Prepared,
    rows: bridge.Dataset,
    target: Target,
    config: Config,
    checkpoints: Checkpoints,
    console: Console,
    earlier_steps: int = 0,
) -> Loop:
    """Set up a loop over `rows`, without validation. Its random draws continue from step `earlier_steps`."""
    settings = config.train
    assert settings.batch_size is not None
    group = ProcessGroup()
    lanes_per_worker = settings.lanes // group.size
    lanes = range(group.rank * lanes_per_worker, (group.rank + 1) * lanes_per_worker)
    unknowns = IdDropout(target.inputs, prepared.record.gaps, settings.unknown_share, settings.seed, group.rank)

    def to_batch(stored: Arrays, step: int) -> Arrays:
        turn = StepContext(earlier_steps + step, lanes)
        return unknowns.hidden(target.training_batch(stored, turn), turn.step)

    optimizer = build_optimizer(config.optimizer, settings.epochs, math.ceil(len(rows) / settings.batch_size))
    return Loop(
        trainer=_trainer(config, target, optimizer),
        dataset=rows,
        batch_size=settings.batch_size,
        stripes=settings.lanes,
        to_batch=to_batch,
        validate=None,
        monitor=target.monitor,
        settings=settings,
        checkpoints=checkpoints,
        team=group,
        console=console,
    )


def _refit(
    prepared: Prepared, folder: Folder, target: Target, judged: Checkpoints, progress: Progress, console: Console
) -> tuple[WeightsFile, Progress]:
    """Train on all rows from the best checkpoint in `judged`, which are the main loop's, and write the weights."""
    rows, target = refit_rows(prepared, target)
    config = refit_config(target.config, progress.best_epoch, len(rows))
    checkpoints = Checkpoints(refit_checkpoints(folder, progress.best_steps), prepared.identity, config.train, console)
    loop = _loop(prepared, rows, target, config, checkpoints, console, progress.best_steps)
    trainer = loop.trainer

    def start() -> models.TrainState:
        state = judged.load(trainer, progress.best_steps)
        restarted = change_rates(state.optimizer, lambda rate: Rate(np.int32(0), rate.scale))
        return trainer.place(state._replace(optimizer=restarted))

    state, refit = dataclasses.replace(loop, epoch_name="refit epoch").run(start)
    if loop.team.rank == 0:
        checkpoints.keep_only({refit.steps})
    return write_weights(folder, trainer._deferred(state.params), loop.team.rank), refit


def _evaluator_for(
    trainer: models.Trainer, target: Target, prepared: Prepared, team: ProcessGroup, console: Console
) -> Evaluator:
    if isinstance(target, NextItems):
        return EventEvaluator(trainer, target, prepared, team, console)
    return Evaluator(trainer, target, prepared, team, console)


def _trainer(config: Config, target: Target, optimizer: optax.GradientTransformation) -> models.Trainer:
    """Build the trainer from the model's shapes alone, without allocating its weights."""
    try:
        shapes = eqx.filter_eval_shape(build_model, target)
        return trainer_for(shapes, target.loss(), optimizer, config.train, config.optimizer.frozen)
    except ValueError as error:
        raise JobError(str(error)) from None


def _announce(trainer: models.Trainer, config: Config, team: ProcessGroup, console: Console) -> None:
    weights = sum(array.size for array in jax.tree.leaves(trainer.shapes.params))
    device = config.train.device
    hardware = f"{len(devices_of(device))} x {environment(device)['device']}"
    if team.size > 1:
        hardware += f", in {team.size} workers"
    console.say(f"training {config.model.name}, {weights:,} weights, on {hardware}")


def _first_state(
    trainer: models.Trainer, target: Target, origin: ParentState | None, console: Console
) -> models.TrainState:
    """Return the initial training state: a new model's, or in a warm start the parent's."""
    with on_host(), lazy_tables():
        model = build_model(target)
    if origin is None:
        return trainer.init(model)
    checkpoints = Checkpoints(origin.checkpoints, {}, target.config.train, console)
    return warm_start_state(origin.run, checkpoints, origin.steps, trainer, model, target)
