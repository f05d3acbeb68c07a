"""The JAX half of a job: train on prepared data, and write the run."""

from __future__ import annotations

import dataclasses
import json
import platform
from importlib import metadata
from typing import Any

import equinox as eqx
import jax

from tensorspan import models
from tensorspan.bridge._storage import Folder

from ._checkpoints import Checkpoints, write_arrays
from ._config import Config
from ._console import Console
from ._errors import JobError
from ._inputs import Inputs
from ._loop import Loop, batch_size_for, for_each_row
from ._model import build_model, corrected, score
from ._optimizer import build_optimizer
from ._output import CHECKPOINTS, RUN
from ._prepared import Prepared
from ._run import FORMAT, METRICS, VERSION, WEIGHTS, Run
from ._warm_start import carried_over


def environment() -> dict[str, str]:
    """What equal bits depend on, besides the data and the config."""
    libraries = {name: metadata.version(name) for name in ("tensorspan", "jax", "jaxlib", "equinox", "optax", "numpy")}
    return {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": jax.local_devices()[0].device_kind,
    } | libraries


def train_run(prepared: Prepared, folder: Folder, config: Config, earlier: Run | None, console: Console) -> None:
    inputs, settings, rows = Inputs(prepared.transform), config.train, prepared.sets["train"]
    shapes = eqx.filter_eval_shape(build_model, config, inputs)
    optimizer = build_optimizer(
        config.optimizer, settings.epochs * -(-len(rows) // batch_size_for(len(rows), settings))
    )
    try:
        trainer = models.Trainer(
            shapes,
            models.binary_loss,
            optimizer,
            lanes=settings.lanes,
            seed=settings.seed,
            embedding_updates=settings.embedding_updates,
            frozen=config.optimizer.frozen,
        )
        like = eqx.filter_eval_shape(trainer.start, shapes)
    except ValueError as error:
        raise JobError(str(error)) from None
    weights = sum(x.size for x in jax.tree.leaves(like.params))
    console.say(
        f"training {config.model.name}, {weights:,} weights, on {jax.local_device_count()} x {environment()['device']}"
    )

    def start() -> models.TrainState:
        state = trainer.init(build_model(config, inputs))
        return trainer.place(carried_over(earlier, state, inputs)) if earlier else state

    def evaluate(params: Any, name: str = "valid") -> dict[str, Any]:
        logits = for_each_row(lambda batch: trainer.predict(params, inputs.batch(batch)), prepared.sets[name])
        return score(for_each_row(lambda batch: batch["label"], prepared.sets[name]), corrected(logits, config))

    def monitored(metrics: dict[str, Any]) -> float:
        return -metrics["auc"] if settings.monitor == "auc" else metrics["logloss"]

    checkpoints = Checkpoints(folder.child(CHECKPOINTS), prepared.identity, settings.keep_checkpoints)
    best, progress = Loop(trainer, rows, inputs.batch, evaluate, monitored, settings, checkpoints, console).run(
        like, start
    )
    metrics = {
        "valid": progress.history[progress.best_epoch - 1]["valid"],
        "test": evaluate(best.params, "test") if "test" in prepared.sets else None,
        "steps": progress.steps,
        "best_epoch": progress.best_epoch,
        "examples_per_second": len(progress.history)
        * len(rows)
        * (1 - progress.untimed / progress.steps)
        / progress.seconds,
        "weights_sha256": models.weights_sha256(best.params),
        "history": progress.history,
    }
    folder.discard("features", folder=True)  # from an attempt that was killed just here
    prepared.transform.save(folder.path("features"), filesystem=folder.fs)
    about = {
        "format": FORMAT,
        "version": VERSION,
        "config": config.given | {"model": dataclasses.asdict(config.model)},  # defaults may change; the model may not
        "data": {key: prepared.about[key] for key in ("classes", "columns", "features")},
        "identity": prepared.identity,
        "best_steps": progress.best_steps,
        "weights_file_sha256": write_arrays(folder, WEIGHTS, best.params),
        "environment": environment(),
    }
    folder.publish(METRICS, json.dumps(metrics, indent=1).encode())
    folder.write_json(RUN, about)
    checkpoints.keep_only({progress.best_steps})  # --init-from starts from that one
    for name in ("valid", "test"):
        if found := metrics[name]:
            console.say(f"{name}: auc {found['auc']:.4f}  logloss {found['logloss']:.4f}  rows {found['rows']:,}")
    console.say(f"wrote {folder.shown}  ({metrics['examples_per_second']:,.0f} examples a second)")
