"""A job's output folder: never an existing one, and gone again if the job is refused."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from tensorspan.bridge._storage import Folder

from ._errors import JobError

RUN, PREPARED = "run.json", "prepared.json"


def check_unused(folder: Folder) -> None:
    if folder.info().is_file:
        raise JobError(f"{folder.shown} is a file, and nothing is overwritten. Choose another --out.")
    if entries := [entry.base_name for entry in folder.list()]:
        what = "an earlier run" if RUN in entries else "prepared data" if PREPARED in entries else repr(entries[0])
        raise JobError(f"{folder.shown} holds {what}, and nothing is overwritten. Choose another --out, or move it away.")


@contextlib.contextmanager
def claimed(folder: Folder) -> Iterator[None]:
    """Make the folder, which must be new or empty. If the block fails, put things back as they were."""
    check_unused(folder)
    existed = folder.exists()
    folder.make("")
    try:
        yield
    except BaseException:
        for entry in folder.list():
            folder.discard(entry.base_name, folder=not entry.is_file)
        if not existed:
            folder.discard("", folder=True)
        raise


def scratch_in(folder: Folder) -> tempfile.TemporaryDirectory[str]:
    """For repaired copies of input files. Executors must see those, and they do see the output."""
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=folder.root if folder.local and os.path.isdir(folder.root) else None)
