"""Write and print a job's results when its training has ended."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import MANIFEST
from tensorspan.models.internal import PyTree

from .._artifacts.histories import history_sets
from .._artifacts.own_files import discard_transform
from .._artifacts.prepared import Prepared
from .._artifacts.records import RunRecord, write_record
from .._artifacts.run import FEATURES, METRICS, REPORT, WEIGHTS, Metrics, StoredRun, scores_by_label
from .._assembly.targets.target import Monitor, Target
from .._base.console import Console, formatted
from .._report.report import report
from .array_files import write_arrays
from .checkpoints import Progress
from .hardware import environment
from .process_group import ProcessGroup

UNPRINTED_METRICS = ("pr_auc", "predicted_over_observed")


class WeightsFile(NamedTuple):
    """The SHA-256 of the weights, and that of their file. The second is empty except on the first worker."""

    weights_sha256: str
    file_sha256: str


def write_weights(folder: Folder, params: PyTree) -> WeightsFile:
    """Write the weights on the first worker. The others must call this too, to send their rows of sharded tables."""
    weights_sha256 = models.weights_sha256(params)
    if ProcessGroup().rank == 0:
        return WeightsFile(weights_sha256, write_arrays(folder, WEIGHTS, params))
    for _ in models.to_chunks(params):
        pass
    return WeightsFile(weights_sha256, "")


def metrics_of(
    progress: Progress, rows: int, final_metrics: Metrics, weights: WeightsFile, refit: Progress | None
) -> Metrics:
    timed_rows = progress.epochs * rows * (1 - progress.untimed / progress.steps)
    return final_metrics | {
        "steps": progress.steps,
        "best_epoch": progress.best_epoch,
        "examples_per_second": timed_rows / progress.seconds,
        "input_wait_share": progress.starved / progress.seconds,
        "weights_sha256": weights.weights_sha256,
        "refit": {"epochs": refit.epochs, "steps": refit.steps} if refit else None,
        "history": progress.history,
    }


def write_run(
    folder: Folder,
    prepared: Prepared,
    target: Target,
    best_steps: int,
    weights: WeightsFile,
    metrics: Metrics,
    task_files: Mapping[str, bytes],
) -> None:
    """Write every file of a run except its weights. The record comes last, and marks the run as finished.

    `task_files` has the contents of any further files that the task stores, by name.
    """
    config = target.config
    record = RunRecord(
        config=config.tables,
        given=config.given,
        data=prepared.record.data,
        link=target.links,
        identity=prepared.identity,
        best_steps=best_steps,
        refit_steps=metrics["refit"]["steps"] if metrics["refit"] else None,
        weights_file_sha256=weights.file_sha256,
        environment=environment(config.train.device),
    )
    discard_transform(folder.child(FEATURES))  # An earlier attempt may have been killed at this point.
    prepared.transform.save(folder.path(FEATURES), filesystem=folder.fs)
    for name in history_sets(prepared.record):
        _copy_dataset(prepared.folder.child(name), prepared.sets[name].files, folder.child(name))
    page = report(folder.root.rpartition("/")[2], config, target, record, metrics)
    files = {METRICS: json.dumps(metrics, indent=1).encode(), REPORT: page.encode(errors="backslashreplace")}
    files |= task_files
    for name, content in files.items():
        folder.publish(name, content)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    write_record(folder, dataclasses.replace(record, files_sha256=checksums))


def _copy_dataset(source: Folder, files: Iterable[str], copy: Folder) -> None:
    for name in (*files, MANIFEST):
        copy.make(posixpath.dirname(name))
        copy.publish(name, source.read(name))


def print_results(folder: Folder, metrics: Metrics, console: Console) -> None:
    for name in ("valid", "test", "popular"):
        for label, scores in scores_by_label(metrics.get(name) or {}).items():
            shown = [f"{key} {formatted(value)}" for key, value in scores.items() if key not in UNPRINTED_METRICS]
            title = f"{name} {label!r}" if label else name
            console.say(f"{title}: {'  '.join(shown)}")
    if metrics["refit"]:
        console.say("those are from before the refit, in which the weights learned the held-out rows too")
    console.say(f"wrote {folder.shown}  ({metrics['examples_per_second']:,.0f} examples a second)")


def print_comparison(parent: StoredRun, monitor: Monitor, metrics: Metrics, console: Console) -> None:
    rows = "test" if metrics["test"] else "valid"
    score = formatted(monitor.value(metrics[rows]))
    baseline = formatted(monitor.value(metrics["parent"]))
    figures = (
        f"on this run's {rows} rows, its {monitor.metric} is {score}, and that of {parent.folder.shown} {baseline}"
    )
    if metrics["better_than_parent"]:
        console.say(f"this run is better than its parent: {figures}")
    else:
        console.warn(f"this run is no better than its parent: {figures}. Keep the parent, or train on more rows.")
