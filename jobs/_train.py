"""`train`: data or prepared data in, a run out."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import platform
from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING, Any

from tensorspan.bridge._storage import Folder, folder_at

from . import _files
from ._config import Config, ConfigLike, read_config
from ._console import Console
from ._errors import JobError, require
from ._inputs import Inputs
from ._output import PREPARED, RUN, check_unused, claimed
from ._prepare import checked_source, prepare_into
from ._prepared import Prepared, config_for, open_prepared
from ._run import FORMAT, METRICS, VERSION, WEIGHTS, Run
from ._session import end_jvm


def train(
    source: Any, out: str | os.PathLike[str], config: ConfigLike = None, *, master: str | None = None, progress: bool = False
) -> Run:
    """Prepare `source` as `prepare` does, unless it is a prepared folder, and train a model into the new folder `out`.

    With `progress`, it prints what the command prints. Raises `JobError`, or the bridge's errors, and then leaves
    `out` as it found it.
    """
    return run_job(source, folder_at(out), config, master, Console(progress), own_process=False)


def run_job(source: Any, folder: Folder, given: ConfigLike, master: str | None, console: Console, own_process: bool) -> Run:
    """With `own_process`, nothing else lives in this process, so its JVM may be ended and its allocator tuned."""
    require("train")
    config = read_config(given)
    check_unused(folder)
    prepared = _prepared_at(config.data.path if source is None else source)
    if prepared:
        config = config_for(prepared, given)
    else:
        source = checked_source(source, config)
    with claimed(folder):
        if not prepared:
            prepare_into(source, folder.child("data"), config, master, console)
            if own_process:
                end_jvm()
            prepared = open_prepared(folder.child("data"))
        _train(prepared, folder, config, console, own_process)
    return Run(folder)


def _prepared_at(source: Any) -> Prepared | None:
    if not isinstance(source, str | os.PathLike) or os.fspath(source).startswith(("table:", "sql:")):
        return None
    try:
        folder = folder_at(source)
        found = folder.exists(PREPARED)
    except OSError:  # Spark may know a file system, or have credentials, that pyarrow lacks
        return None
    return open_prepared(folder) if found else None


def _train(prepared: Prepared, folder: Folder, config: Config, console: Console, own_process: bool) -> None:
    import jax

    from tensorspan import models

    from ._fit import outputs, run_epochs
    from ._model import build_model, corrected, score

    models.configure(allocator=own_process)
    inputs, settings = Inputs(prepared.transform), config.train
    model = build_model(config, inputs)
    try:
        trainer = models.Trainer(
            model,
            models.binary_loss,
            models.optimizer(config.optimizer.name, config.optimizer.learning_rate),
            lanes=settings.lanes,
            seed=settings.seed,
            embedding_updates=settings.embedding_updates,
        )
    except ValueError as error:
        raise JobError(str(error)) from None
    devices = f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"
    console.say(f"training {config.model.name}, {sum(x.size for x in jax.tree.leaves(model)):,} weights, on {devices}")

    def evaluate(params: Any, name: str = "valid") -> dict[str, Any]:
        labels, logits = outputs(trainer, params, prepared.sets[name], inputs.batch)
        return score(labels, corrected(logits, config))

    fitted = run_epochs(trainer, model, prepared.sets["train"], inputs.batch, evaluate, settings, console)
    metrics = {
        "valid": fitted.history[fitted.best_epoch - 1]["valid"],
        "test": evaluate(trainer.place(fitted.model), "test") if "test" in prepared.sets else None,
        "steps": fitted.steps,
        "best_epoch": fitted.best_epoch,
        "examples_per_second": fitted.examples_per_second,
        "weights_sha256": models.weights_sha256(fitted.model),
        "history": fitted.history,
    }
    weights = models.weights_to_bytes(fitted.model)
    prepared.transform.save(folder.path("features"), filesystem=folder.fs)
    folder.publish(WEIGHTS, weights)
    folder.publish(METRICS, json.dumps(metrics, indent=1).encode())
    libraries = {name: metadata.version(name) for name in ("tensorspan", "jax", "jaxlib", "equinox", "optax", "numpy")}
    about = {
        "format": FORMAT,
        "version": VERSION,
        "config": config.given | {"model": dataclasses.asdict(config.model)},  # defaults may change; the model may not
        "data": {key: prepared.about[key] for key in ("classes", "columns", "sets")},
        "weights_file_sha256": hashlib.sha256(weights).hexdigest(),
        "environment": {"python": platform.python_version(), "machine": platform.machine(), "devices": devices} | libraries,
    }
    folder.write_json(RUN, about)
    for name in ("valid", "test"):
        if found := metrics[name]:
            console.say(f"{name}: auc {found['auc']:.4f}  logloss {found['logloss']:.4f}  rows {found['rows']:,}")
    console.say(f"wrote {folder.shown}  ({fitted.examples_per_second:,.0f} examples a second)")
