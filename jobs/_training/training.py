"""The JAX half of a job: train on prepared data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import optax

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import Loss, Model, deferred_tables, on_host

from .._assembly.inputs import Inputs
from .._assembly.long_rows import check_long_rows
from .._assembly.model import build_model
from .._assembly.optimizer import build_optimizer
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.registry import stored_target, target_of
from .._assembly.targets.target import Target, Turn, sampled
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.config import Config
from .._config.settings import Train
from .._store.prepared import Prepared
from .._store.run import CHECKPOINTS, StoredRun
from .checkpoints import Checkpoints
from .event_judge import EventJudge
from .hardware import devices_of, environment
from .judge import Judge
from .loop import Loop
from .results import metrics_of, print_comparison, print_results, write_run, write_weights
from .team import Team
from .unknowns import Unknowns
from .warm_start import carried_over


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
    """Train a run into `folder`. The config has every default filled in."""
    check_long_rows(prepared, console)
    team = Team()
    training_rows = prepared.sets["train"]
    target = target_of(config)(config, Inputs(prepared.transform), prepared.record)
    parent = stored_target(earlier) if earlier else None
    target.start(training_rows, lambda: sampled(training_rows, lambda stored: stored["label"]), parent)
    batch_size = config.train.batch_size
    assert batch_size is not None
    steps_per_epoch = math.ceil(len(training_rows) / batch_size)
    optimizer = build_optimizer(config.optimizer, config.train.epochs, steps_per_epoch)
    trainer = _trainer(config, target, optimizer)
    _announce(trainer, config, team, console)

    judge = _judge(trainer, target, prepared, team, console)
    own_lanes = config.train.lanes // team.size
    lanes = range(team.rank * own_lanes, (team.rank + 1) * own_lanes)
    unknowns = Unknowns(target.inputs, prepared.record.gaps, config.train.unknown_share, config.train.seed, team.rank)
    checkpoints = Checkpoints(folder.child(CHECKPOINTS), prepared.identity, config.train, console)
    loop = Loop(
        trainer=trainer,
        dataset=training_rows,
        batch_size=batch_size,
        stripes=config.train.lanes,
        to_batch=lambda stored, step: unknowns.hidden(target.training_batch(stored, Turn(step, lanes)), step),
        validate=judge.validate,
        monitor=target.monitor,
        settings=config.train,
        checkpoints=checkpoints,
        team=team,
        console=console,
        stops=stops,
    )
    best, progress = loop.run(lambda: _first_state(trainer, target, earlier, console))

    verdict = judge.verdict(best.params, progress.history[progress.best_epoch - 1]["valid"])
    params = trainer._deferred(best.params)
    weights_sha256 = models.weights_sha256(params)
    weights_file = write_weights(folder, params, team.rank)
    del best, params  # so that memory never holds the parent's state too
    if parent is not None:
        verdict |= judge.against(parent, _first_state(trainer, target, earlier, console).params, verdict)
    if team.rank != 0:
        return
    metrics = metrics_of(progress, len(training_rows), verdict, weights_sha256)
    write_run(folder, prepared, target, progress.best_steps, weights_file, metrics)
    checkpoints.keep_only({progress.best_steps})  # --init-from starts from that one
    print_results(folder, metrics, console)
    if earlier is not None:
        print_comparison(earlier, target.monitor, metrics, console)


def _judge(trainer: models.Trainer, target: Target, prepared: Prepared, team: Team, console: Console) -> Judge:
    if isinstance(target, NextItems):
        return EventJudge(trainer, target, prepared, team, console)
    return Judge(trainer, target, prepared, team, console)


def _trainer(config: Config, target: Target, optimizer: optax.GradientTransformation) -> models.Trainer:
    try:
        shapes = eqx.filter_eval_shape(build_model, target)
        return trainer_for(shapes, target.loss(), optimizer, config.train, config.optimizer.frozen)
    except ValueError as error:
        raise JobError(str(error)) from None


def _announce(trainer: models.Trainer, config: Config, team: Team, console: Console) -> None:
    weights = sum(array.size for array in jax.tree.leaves(trainer.shapes.params))
    device = config.train.device
    hardware = f"{len(devices_of(device))} x {environment(device)['device']}"
    if team.size > 1:
        hardware += f", in {team.size} workers"
    console.say(f"training {config.model.name}, {weights:,} weights, on {hardware}")


def _first_state(
    trainer: models.Trainer, target: Target, earlier: StoredRun | None, console: Console
) -> models.TrainState:
    with on_host(), deferred_tables():
        model = build_model(target)
    if earlier is None:
        return trainer.init(model)
    checkpoints = Checkpoints(earlier.folder.child(CHECKPOINTS), {}, target.config.train, console)
    return carried_over(earlier, checkpoints, earlier.record.best_steps, trainer, model, target.inputs)
