"""Check every file of a run that has a checksum."""

from __future__ import annotations

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder

from .background import BACKGROUND
from .checkpoint_files import files_of, read_description, saved_steps
from .counted_rows import COUNTED_ROWS
from .histories import history_sets
from .large_files import check_file
from .own_files import prepared_files
from .prepared import open_prepared
from .records import StartedRecord, read_record
from .refit import REFITTED_ROWS, refit_checkpoints
from .run import CHECKPOINTS, DATA, FEATURES, METRICS, REPORT, WEIGHTS, StoredRun


def verify_run(run: StoredRun) -> list[str]:
    """Check a run's files, and raise at the first damaged one. Return the names of those that have no checksum.

    Most parts may be absent: predictions need only the weights and the features, so users may have deleted the rest.
    """
    folder = run.folder
    check_file(folder, WEIGHTS, run.record.weights_file_sha256)
    bridge.features.load(folder.path(FEATURES), filesystem=folder.fs)
    if folder.exists(StartedRecord.FILE):
        read_record(folder, StartedRecord)
    if folder.exists(CHECKPOINTS):
        _check_checkpoints(folder.child(CHECKPOINTS), run.record.best_steps)
        if run.record.refit_steps is not None:
            _check_checkpoints(refit_checkpoints(folder, run.record.best_steps), run.record.refit_steps)
    for name in history_sets(run.record.data):
        run.dataset(name).verify()
    if any(prepared_files(folder.child(DATA))):
        for dataset in open_prepared(folder.child(DATA)).sets.values():
            dataset.verify()
    checksums = run.record.files_sha256
    present = [name for name in (METRICS, REPORT, REFITTED_ROWS, BACKGROUND, COUNTED_ROWS) if folder.exists(name)]
    for name in checksums.keys() & present:
        folder.read_checked(name, checksums[name])
    return [name for name in present if name not in checksums]


def _check_checkpoints(checkpoints: Folder, needed: int) -> None:
    for steps in {needed, *saved_steps(checkpoints)}:
        for name, checksum in files_of(steps, read_description(checkpoints, steps)).items():
            check_file(checkpoints, name, checksum)
