"""A job's output folder: never an existing one, and gone again if the job is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import pyarrow.fs as pafs

from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .own_files import PREPARING, TEMPORARY, discard_output, discard_prepared, is_link
from .records import PreparedRecord, RunRecord, StartedRecord

MAILBOXES = "workers"  # a folder, while there are any


def check_unused(folder: Folder) -> None:
    if folder.info().is_file:
        raise JobError(f"{folder.shown} is a file, and nothing is overwritten. Choose another --out.")
    entries = [entry.base_name for entry in folder.list() if not TEMPORARY.fullmatch(entry.base_name)]
    if not entries:
        return
    with exclusive(folder):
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
    """Make the folder, which must be new or empty. If the block fails, put things back, `unless` that is a loss."""
    check_unused(folder)
    existed = folder.exists()
    folder.make("")
    with exclusive(folder):
        try:
            yield
        except BaseException:
            if unless():
                raise
            with contextlib.suppress(OSError):  # the first error is the one to show
                discard_output(folder)
                # On an object store, deleting a folder would write to its parent.
                if not existed and not folder.is_object_store and not folder.list():
                    folder.discard("", folder=True)
            raise


@contextlib.contextmanager
def preparing_in(folder: Folder) -> Iterator[None]:
    """Make a folder inside a run ready for the ETL. What a killed or failed ETL wrote goes, and users' files stay."""
    check_no_link(folder)
    discard_prepared(folder)
    folder.make("")
    with exclusive(folder):
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # the first error is the one to show
                discard_prepared(folder)
            raise


def check_no_link(folder: Folder) -> None:
    if is_link(folder):
        raise JobError(f"{folder.shown} is a link, and nothing is overwritten. Remove it, or choose another --out.")


def exclusive(folder: Folder) -> contextlib.AbstractContextManager[bool]:
    """Refuse a second job in a local folder. Other stores have no lock to offer."""
    return folder.locked(JobError(f"another job is running in {folder.shown}. Wait for it, or stop it."))


def check_not_half_prepared(folder: Folder) -> None:
    if (
        folder.info().type == pafs.FileType.Directory
        and folder.exists(PREPARING)
        and not folder.exists(PreparedRecord.FILE)
    ):
        with exclusive(folder):
            raise JobError(
                f"{folder.shown} holds prepared data that was never finished. Delete it, and run prepare again."
            )
