"""Describe a dataset, prepared data or a run."""

from __future__ import annotations

from tensorspan import bridge
from tensorspan.bridge._base.storage import folder_at

from ._artifacts.output import check_not_half_prepared
from ._artifacts.prepared import is_prepared, open_prepared
from ._artifacts.run import StoredRun, is_finished, open_run
from ._artifacts.verify import verify_run
from ._base.console import Console
from ._report.report import metrics_rows


def inspect(path: str, verify: bool, console: Console) -> None:
    """Print a summary of whatever is at `path`. With `verify`, also check its files against their checksums."""
    folder = folder_at(path)
    check_not_half_prepared(folder)
    unchecked = []
    if is_finished(folder):
        run = open_run(folder)
        unchecked = verify_run(run) if verify else []
        _describe_run(run, console)
    elif is_prepared(folder):
        prepared = open_prepared(folder)
        console.say(f"prepared data {folder.shown}: {len(prepared.transform.features)} features")
        for name, dataset in prepared.sets.items():
            _describe_dataset(folder.show(name), dataset, verify, console)
    else:
        _describe_dataset(folder.shown, bridge.open(path), verify, console)
    if verify:
        console.say("all checksums match")
    if unchecked:
        console.say(f"without a checksum, and so not checked: {', '.join(unchecked)}")


def _describe_dataset(shown: str, dataset: bridge.Dataset, verify: bool, console: Console) -> None:
    files = dataset.files
    console.say(f"dataset {shown}: {len(dataset):,} rows, {len(files):,} files, {sum(files.values()):,} bytes")
    console.say(f"digest {dataset.digest}")
    console.table(dataset._summary())
    if verify:
        dataset.verify()


def _describe_run(run: StoredRun, console: Console) -> None:
    metrics = run.metrics
    console.say(
        f"run {run.folder.shown}: {run.config.model.name}, {len(run.transform.features)} features, "
        f"{metrics['steps']:,} steps"
    )
    console.say(f"weights_sha256 {metrics['weights_sha256']}")
    console.table(metrics_rows(metrics))
    console.say("made with " + ", ".join(f"{name} {version}" for name, version in run.record.environment.items()))
