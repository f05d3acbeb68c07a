"""A job that fails between its ETL and its first checkpoint keeps its data, and any next job may have its folder.

Until that job has data of its own, the folder stays the failed job's, so a job that is refused changes nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
from collections.abc import Iterator

from tensorspan.bridge._base.storage import Folder

from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._config.identity import Identity
from .checkpoint_files import saved_steps
from .output import check_no_link
from .own_files import discard_prepared, prepared_files
from .prepared import Prepared, is_prepared, open_prepared
from .records import PreparedRecord, StartedRecord, read_record, write_record
from .run import CHECKPOINTS, DATA, is_finished

FAILED = "failed"  # an empty file
DATA_AGAIN = "data-again"  # where the ETL writes while the folder has prepared data
AFTER_THE_ETL = ("[train]", "[optimizer]", "the order of [optimizer")  # how the keys begin that can't change the data


def has_work(folder: Folder) -> bool:
    return folder.exists(CHECKPOINTS) or is_prepared(folder.child(DATA))


def has_failed_early(folder: Folder) -> bool:
    return not folder.info().is_file and folder.exists(FAILED) and folder.exists(StartedRecord.FILE)


@contextlib.contextmanager
def keeping_data(folder: Folder, console: Console) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # the first error is the one to show
            if not saved_steps(folder.child(CHECKPOINTS)) and not is_finished(folder):
                folder.publish(FAILED, b"")
                if is_prepared(folder.child(DATA)):
                    console.say(f"the ETL is kept: {folder.show(DATA)} is prepared data, and train takes it as DATA")
        raise


def holds_other_data(folder: Folder, now: StartedRecord) -> bool:
    """Whether a failed job's folder has prepared data, and the new job isn't sure to prepare the same."""
    return is_prepared(folder.child(DATA)) and not _prepares_the_same(read_record(folder, StartedRecord), now)


def adopt(folder: Folder, now: StartedRecord, config: Config) -> None:
    """Give the folder to a job that has no data to replace there."""
    data = folder.child(DATA)
    if is_prepared(data) and not holds_other_data(folder, now):
        write_record(data, dataclasses.replace(read_record(data, PreparedRecord), given=config.given))
    write_record(folder, now)
    discard_prepared(folder.child(DATA_AGAIN))
    folder.discard(FAILED)


def replace_data(folder: Folder, now: StartedRecord) -> None:
    """Give the folder to a job that has prepared its data in `DATA_AGAIN`, and move that data into place.

    Whenever this is killed, the folder's record never names one job while `data` is whole and the other's.
    """
    data = folder.child(DATA)
    check_no_link(data)
    discard_prepared(data)
    if is_prepared(data):
        raise JobError(f"can't delete the earlier job's data in {data.shown}. Choose another --out.")
    write_record(folder, now)
    fresh = folder.child(DATA_AGAIN)
    for name in sorted(prepared_files(fresh), key=lambda name: name == PreparedRecord.FILE):
        data.make(posixpath.dirname(name))
        folder.move(f"{DATA_AGAIN}/{name}", f"{DATA}/{name}")
    discard_prepared(fresh)
    folder.discard(FAILED)


def discard_other_data(folder: Folder, used: Prepared) -> None:
    """Once a run is finished, delete a failed job's data, which would pass for the run's own.

    It compares their contents, so it keeps the run's input whatever path led to that.
    """
    data = folder.child(DATA)
    if is_prepared(data) and open_prepared(data).identity != used.identity:
        discard_prepared(data)


def _prepares_the_same(before: StartedRecord, now: StartedRecord) -> bool:
    same_files = now.files is not None and now.files == before.files
    return same_files and _etl_identity(before.identity) == _etl_identity(now.identity)


def _etl_identity(identity: Identity) -> Identity:
    return {key: value for key, value in identity.items() if not key.startswith(AFTER_THE_ETL)}
