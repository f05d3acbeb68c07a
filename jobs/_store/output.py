"""A job's output folder: never an existing one, and gone again if the job is refused."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .records import PreparedRecord, RunRecord, StartedRecord

TEMPORARY = re.compile(r"[0-9a-f]{32}\.tmp")  # a file that was being published when a job was killed


def check_unused(folder: Folder) -> None:
    if folder.info().is_file:
        raise JobError(f"{folder.shown} is a file, and nothing is overwritten. Choose another --out.")
    entries = [entry.base_name for entry in folder.list() if not TEMPORARY.fullmatch(entry.base_name)]
    if not entries:
        return
    if RunRecord.FILE in entries:
        what = "an earlier run"
    elif StartedRecord.FILE in entries:
        raise JobError(
            f"{folder.shown} holds an earlier run, unfinished. Go on with --resume, or choose another --out."
        )
    elif PreparedRecord.FILE in entries:
        what = "prepared data"
    else:
        what = repr(entries[0])
    raise JobError(f"{folder.shown} holds {what}, and nothing is overwritten. Choose another --out, or move it away.")


@contextlib.contextmanager
def claimed(folder: Folder, unless: str | None = None) -> Iterator[None]:
    """Make the folder, which must be new or empty. If the block fails, put things back, `unless` that entry exists."""
    check_unused(folder)
    existed = folder.exists()
    folder.make("")
    with exclusive(folder):
        try:
            yield
        except BaseException:
            if unless and folder.exists(unless):
                raise
            for entry in folder.list():
                folder.discard(entry.base_name, folder=not entry.is_file)
            if not existed:
                folder.discard("", folder=True)
            raise


@contextlib.contextmanager
def exclusive(folder: Folder) -> Iterator[None]:
    """Refuse a second job in a local folder. The lock ends with its process; other stores have none to offer."""
    if not folder.local or sys.platform == "win32":
        yield
        return
    import fcntl  # which Windows lacks

    descriptor = os.open(folder.root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another job is running in {folder.shown}. Wait for it, or stop it.") from None
        except OSError:  # a file system without locks
            pass
        yield
    finally:
        os.close(descriptor)


def scratch_in(folder: Folder) -> tempfile.TemporaryDirectory[str]:
    """For repaired copies of input files. Executors must see those, and they do see the output."""
    return tempfile.TemporaryDirectory(
        prefix="scratch-", dir=folder.root if folder.local and os.path.isdir(folder.root) else None
    )
