"""Describe a dataset, prepared data or a run."""

from __future__ import annotations

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder, folder_at

from ._base.console import Console
from ._report.report import metrics_rows
from ._run import Run
from ._store.output import PREPARED, RUN
from ._store.prepared import open_prepared


def inspect(path: str, verify: bool, console: Console) -> None:
    folder = folder_at(path)
    if folder.exists(RUN):
        _run(folder, verify, console)
    elif folder.exists(PREPARED):
        prepared = open_prepared(folder)
        console.say(f"prepared data {folder.shown}: {len(prepared.transform.features)} features")
        for name, dataset in prepared.sets.items():
            _dataset(folder.show(name), dataset, verify, console)
    else:
        _dataset(folder.shown, bridge.open(path), verify, console)
    if verify:
        console.say("all checksums match")


def _dataset(shown: str, dataset: bridge.Dataset, verify: bool, console: Console) -> None:
    files = dataset.files
    console.say(f"dataset {shown}: {len(dataset):,} rows, {len(files):,} files, {sum(files.values()):,} bytes")
    console.say(f"digest {dataset.digest}")
    console.table(dataset._summary())
    if verify:
        dataset.verify()


def _run(folder: Folder, verify: bool, console: Console) -> None:
    run = Run(folder)
    metrics = run.metrics
    console.say(
        f"run {folder.shown}: {run._config.model.name}, {len(run.transform.features)} features, "
        f"{metrics['steps']:,} steps"
    )
    console.say(f"weights_sha256 {metrics['weights_sha256']}")
    console.table(metrics_rows(metrics))
    console.say("made with " + ", ".join(f"{name} {version}" for name, version in run._about["environment"].items()))
    if verify:
        run._weights()
