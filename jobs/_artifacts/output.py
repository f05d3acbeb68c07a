"""Claim a job's output folder, which must be new or empty, and clean it up if the job is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import pyarrow.fs as pafs

from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .own_files import PREPARING, TEMPORARY, discard_output, discard_prepared, is_link
from .records import PreparedRecord, RunRecord, StartedRecord

MAILBOXES = "workers"  # a subfolder that exists only while workers run


def check_unused(folder: Folder) -> None:
    """Raise `JobError`, saying what is there, unless the folder is absent or holds only our temporary files."""
    if folder.info().is_file:
        raise JobError(f"{folder.shown} is a file, and nothing is overwritten. Choose another --out.")
    entries = [entry.base_name for entry in folder.list() if not TEMPORARY.fullmatch(entry.base_name)]
    if not entries:
        return
    with exclusive(folder):  # This raises if a job is running there, which explains the files best.
        pass
    check_not_half_prepared(folder)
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
def claim_folder(folder: Folder, unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Create and lock the folder, which must be new or empty.

    If the block fails, delete what the job wrote, except when `unless()` says that it is worth keeping.
    """
    check_unused(folder)
    existed = folder.exists()
    folder.make("")
    with exclusive(folder):
        try:
            yield
        except BaseException:
            if unless():
                raise
            with contextlib.suppress(OSError):  # Don't hide the original error.
                discard_output(folder)
                # On an object store, deleting a folder would write to its parent.
                if not existed and not folder.is_object_store and not folder.list():
                    folder.discard("", folder=True)
            raise


@contextlib.contextmanager
def preparing_in(folder: Folder) -> Iterator[None]:
    """Create and lock a run's subfolder for the ETL. Delete what a killed or failed ETL wrote, but no user's file."""
    check_no_link(folder)
    discard_prepared(folder)
    folder.make("")
    with exclusive(folder):
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # Don't hide the original error.
                discard_prepared(folder)
            raise


def check_no_link(folder: Folder) -> None:
    if is_link(folder):
        raise JobError(f"{folder.shown} is a link, and nothing is overwritten. Remove it, or choose another --out.")


def exclusive(folder: Folder) -> contextlib.AbstractContextManager[bool]:
    """Lock a local folder, and raise `JobError` if another job holds the lock. Other file systems have no locks."""
    return folder.locked(JobError(f"another job is running in {folder.shown}. Wait for it, or stop it."))


def check_not_half_prepared(folder: Folder) -> None:
    """Raise `JobError` if the folder holds the output of an ETL that is still running, or that was killed."""
    is_directory = folder.info().type == pafs.FileType.Directory
    if is_directory and folder.exists(PREPARING) and not folder.exists(PreparedRecord.FILE):
        with exclusive(folder):
            raise JobError(
                f"{folder.shown} holds prepared data that was never finished. Delete it, and run prepare again."
            )
