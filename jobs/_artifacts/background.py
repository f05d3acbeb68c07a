"""Store and read a run's background: the rows that `contributions` compares a row with."""

from __future__ import annotations

import io
from collections.abc import Iterable

import numpy as np

from tensorspan import bridge

from .._base.errors import JobError
from .prepared import is_prepared, open_prepared
from .run import DATA, StoredRun

BACKGROUND = "background.npz"
BACKGROUND_ROWS = 64
FIRST_ROWS = 4096  # A set is stored in hash order, so its first rows are a fair sample, and cheap to read.


def background_file(valid: bridge.Dataset, keys: Iterable[str]) -> bytes:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **_sample(valid, keys))
    return file.getvalue()


def read_background(run: StoredRun, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Read the background. A run that stored none gets the same rows from its prepared data."""
    checksum = run.record.files_sha256.get(BACKGROUND)
    if checksum is not None and run.folder.exists(BACKGROUND):
        with np.load(io.BytesIO(run.folder.read_checked(BACKGROUND, checksum))) as file:
            return dict(file)
    if not is_prepared(run.folder.child(DATA)):
        raise JobError(
            f"{run.folder.shown} holds neither {BACKGROUND} nor its prepared data, so it has no rows to compare with. "
            f"Copy the prepared data into {run.folder.show(DATA)}, or train again."
        )
    return _sample(open_prepared(run.folder.child(DATA)).sets["valid"], keys)


def _sample(valid: bridge.Dataset, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Take evenly spaced rows, because equal rows lie next to each other."""
    count = min(len(valid), FIRST_ROWS)
    rows = valid[np.unique(np.arange(BACKGROUND_ROWS) * count // BACKGROUND_ROWS)]
    return {str(key): rows[key] for key in keys}
