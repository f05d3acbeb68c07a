"""What a job leaves when its training has ended."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import posixpath
from collections.abc import Iterable

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import MANIFEST
from tensorspan.models.internal import PyTree

from .._assembly.targets.target import Monitor, Target
from .._base.console import Console, formatted
from .._report.report import report
from .._store.prepared import Prepared
from .._store.records import RunRecord, write_record
from .._store.run import FEATURES, HISTORIES, METRICS, REPORT, USERS, WEIGHTS, Metrics, StoredRun, scores_by_label
from .array_files import write_arrays
from .checkpoints import Progress
from .hardware import environment

UNPRINTED = ("pr_auc", "predicted_over_observed")


def write_weights(folder: Folder, params: PyTree, rank: int) -> str:
    """Returns the file's SHA-256 on the first worker. The others take part by handing it their rows."""
    if rank == 0:
        return write_arrays(folder, WEIGHTS, params)
    for _ in models.to_chunks(params):
        pass
    return ""


def metrics_of(progress: Progress, rows: int, verdict: Metrics, weights_sha256: str) -> Metrics:
    timed_rows = progress.epochs * rows * (1 - progress.untimed / progress.steps)
    return verdict | {
        "steps": progress.steps,
        "best_epoch": progress.best_epoch,
        "examples_per_second": timed_rows / progress.seconds,
        "input_wait_share": progress.starved / progress.seconds,
        "weights_sha256": weights_sha256,
        "history": progress.history,
    }


def write_run(
    folder: Folder, prepared: Prepared, target: Target, best_steps: int, weights_file: str, metrics: Metrics
) -> None:
    """`weights_file` is the result of `write_weights`."""
    config = target.config
    record = RunRecord(
        config=config.tables,
        given=config.given,
        data=prepared.record.data,
        link=target.links,
        identity=prepared.identity,
        best_steps=best_steps,
        weights_file_sha256=weights_file,
        environment=environment(config.train.device),
    )
    folder.discard(FEATURES, folder=True)  # from an attempt that was killed just here
    prepared.transform.save(folder.path(FEATURES), filesystem=folder.fs)
    for name in (USERS, HISTORIES) if config.data.events else ():
        _copy_dataset(prepared.folder.child(name), prepared.sets[name].files, folder.child(name))
    page = report(folder.root.rpartition("/")[2], config, target, record, metrics)
    files = {METRICS: json.dumps(metrics, indent=1).encode(), REPORT: page.encode(errors="backslashreplace")}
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
            shown = [f"{key} {formatted(value)}" for key, value in scores.items() if key not in UNPRINTED]
            console.say(f"{name}{label and f' {label!r}'}: {'  '.join(shown)}")
    console.say(f"wrote {folder.shown}  ({metrics['examples_per_second']:,.0f} examples a second)")


def print_comparison(earlier: StoredRun, monitor: Monitor, metrics: Metrics, console: Console) -> None:
    rows = "test" if metrics["test"] else "valid"
    own, parents = (formatted(monitor.value(metrics[name])) for name in (rows, "parent"))
    figures = f"on this run's {rows} rows, its {monitor.metric} is {own}, and that of {earlier.folder.shown} {parents}"
    if metrics["better_than_parent"]:
        console.say(f"this run is better than its parent: {figures}")
    else:
        console.warn(f"this run is no better than its parent: {figures}. Keep the parent, or train on more rows.")
