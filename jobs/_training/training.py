"""The JAX half of a job: train on prepared data, and write the run."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import equinox as eqx
import jax

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models._step.runtime import on_host

from .._assembly.inputs import Arrays, Inputs
from .._assembly.model import build_model
from .._assembly.optimizer import build_optimizer
from .._assembly.tasks import task_for
from .._base.console import Console, formatted
from .._base.errors import JobError
from .._config.config import Config
from .._config.settings import Train
from .._report.report import report
from .._run import FORMAT, METRICS, REPORT, VERSION, WEIGHTS, Run
from .._store.output import CHECKPOINTS, RUN
from .._store.prepared import Prepared
from .checkpoints import Checkpoints, Progress, write_arrays
from .hardware import devices_of, environment
from .loop import Loop, batch_size_for, for_each_row
from .team import Team
from .warm_start import carried_over

LANE_ROWS = 32  # the least by default, where a lane's rows are each other's statistics or negatives


def trainer_for(model: Any, loss: Any, optimizer: Any, settings: Train, **options: Any) -> models.Trainer:
    keys = ("lanes", "seed", "embedding_updates", "embedding_l2", "precision", "shard_tables")
    options |= {key: getattr(settings, key) for key in keys}
    return models.Trainer(model, loss, optimizer, devices=devices_of(settings.device), **options)


def train_run(prepared: Prepared, folder: Folder, config: Config, earlier: Run | None, console: Console) -> None:
    inputs, settings, rows, team = Inputs(prepared.transform), config.train, prepared.sets["train"], Team()
    task = task_for(config, inputs, rows, earlier._link if earlier else None)
    together = config.task == "retrieval" or (config.model.batch_norm and config.model.reads("batch_norm"))
    size = batch_size_for(len(rows), settings, LANE_ROWS if together else 1)
    if together and size < 2 * settings.lanes:
        raise JobError(f"this model needs two rows or more in each of {settings.lanes} lanes. Raise batch_size.")
    optimizer = build_optimizer(config.optimizer, settings.epochs * -(-len(rows) // size))
    try:
        shapes = eqx.filter_eval_shape(build_model, config, inputs)
        trainer = trainer_for(shapes, task.loss, optimizer, settings, frozen=config.optimizer.frozen)
    except ValueError as error:
        raise JobError(str(error)) from None
    weights = sum(x.size for x in jax.tree.leaves(trainer.shapes.params))
    hardware = f"{len(devices_of(settings.device))} x {environment(settings.device)['device']}"
    workers = f", in {team.size} workers" * (team.size > 1)
    console.say(f"training {config.model.name}, {weights:,} weights, on {hardware}{workers}")

    def start() -> models.TrainState:
        with on_host():
            model = build_model(config, inputs)
        state = trainer.init(model)
        return trainer.place(carried_over(earlier, trainer.collect(state), inputs)) if earlier else state

    def observe(params: Any, name: str) -> Arrays:
        def forward(batch: Arrays, function: Any = None) -> Any:
            return trainer.predict(params, batch, function)

        return for_each_row(lambda stored: task.observe(forward, stored), prepared.sets[name], team, console)

    def validate(params: Any) -> dict[str, Any]:
        return task.score(observe(params, "valid"))

    checkpoints = Checkpoints(folder.child(CHECKPOINTS), prepared.identity, settings.keep_checkpoints)
    loop = Loop(trainer, rows, size, task.batch, validate, config.monitor, settings, checkpoints, team, console)
    best, progress = loop.run(start)
    last = "test" if "test" in prepared.sets else "valid"
    seen, params = observe(best.params, last), trainer.collect(best.params)
    if team.rank != 0:
        return
    metrics = _metrics(progress, len(rows), task.score(seen) if last == "test" else None, params)
    metrics["curves"] = task.curves(seen)
    about = {
        "format": FORMAT,
        "version": VERSION,
        "config": config.given | {"model": dataclasses.asdict(config.model)},  # defaults may change; the model may not
        "data": {key: prepared.about[key] for key in ("classes", "columns", "types", "features", "left_out", "sets")},
        "link": task.link._asdict(),
        "identity": prepared.identity,
        "best_steps": progress.best_steps,
        "weights_file_sha256": write_arrays(folder, WEIGHTS, params),
        "environment": environment(settings.device),
    }
    folder.discard("features", folder=True)  # from an attempt that was killed just here
    prepared.transform.save(folder.path("features"), filesystem=folder.fs)
    folder.publish(METRICS, json.dumps(metrics, indent=1).encode())
    page = report(folder.root.rpartition("/")[2], config, prepared.transform, about, metrics)
    folder.publish(REPORT, page.encode(errors="backslashreplace"))
    folder.write_json(RUN, about)
    checkpoints.keep_only({progress.best_steps})  # --init-from starts from that one
    for name in ("valid", "test"):
        if metrics[name]:
            shown = {key: x for key, x in metrics[name].items() if key not in ("pr_auc", "predicted_over_observed")}
            console.say(f"{name}: " + "  ".join(f"{key} {formatted(value)}" for key, value in shown.items()))
    console.say(f"wrote {folder.shown}  ({metrics['examples_per_second']:,.0f} examples a second)")


def _metrics(progress: Progress, rows: int, test: dict[str, Any] | None, params: Any) -> dict[str, Any]:
    timed_rows = len(progress.history) * rows * (1 - progress.untimed / progress.steps)
    return {
        "valid": progress.history[progress.best_epoch - 1]["valid"],
        "test": test,
        "steps": progress.steps,
        "best_epoch": progress.best_epoch,
        "examples_per_second": timed_rows / progress.seconds,
        "input_wait_share": progress.starved / progress.seconds,
        "weights_sha256": models.weights_sha256(params),
        "history": progress.history,
    }
