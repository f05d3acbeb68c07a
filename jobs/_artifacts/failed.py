"""Keep the prepared data of a job that fails before its first checkpoint, and let any next job take over its folder.

The folder belongs to the failed job until the next one has data of its own, so a job that is refused changes nothing.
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

FAILED = "failed"  # an empty marker file
DATA_AGAIN = "data-again"  # where the ETL writes if the folder already holds prepared data
# An identity's keys with these prefixes can't change the prepared data.
TRAINING_ONLY_KEYS = ("[train]", "[optimizer]", "the order of [optimizer")


def has_work(folder: Folder) -> bool:
    """Return whether a run's folder holds checkpoints or prepared data."""
    return folder.exists(CHECKPOINTS) or is_prepared(folder.child(DATA))


def has_failed_early(folder: Folder) -> bool:
    return not folder.info().is_file and folder.exists(FAILED) and folder.exists(StartedRecord.FILE)


@contextlib.contextmanager
def keeping_data(folder: Folder, console: Console) -> Iterator[None]:
    """If the block fails before the first checkpoint, mark the folder as failed and say where its data is kept."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # Don't hide the original error.
            if not saved_steps(folder.child(CHECKPOINTS)) and not is_finished(folder):
                folder.publish(FAILED, b"")
                if is_prepared(folder.child(DATA)):
                    console.say(f"the ETL is kept: {folder.show(DATA)} is prepared data, and train takes it as DATA")
        raise


def holds_other_data(folder: Folder, new: StartedRecord) -> bool:
    """Return whether a failed job's folder has prepared data that the new job may not prepare identically."""
    return is_prepared(folder.child(DATA)) and not _prepares_the_same(read_record(folder, StartedRecord), new)


def adopt(folder: Folder, new: StartedRecord, config: Config) -> None:
    """Hand the folder to a new job that doesn't need to replace any prepared data in it."""
    data = folder.child(DATA)
    if is_prepared(data) and not holds_other_data(folder, new):
        write_record(data, dataclasses.replace(read_record(data, PreparedRecord), given=config.given))
    write_record(folder, new)
    discard_prepared(folder.child(DATA_AGAIN))
    folder.discard(FAILED)


def replace_data(folder: Folder, new: StartedRecord) -> None:
    """Hand the folder to a new job that has prepared its data in `DATA_AGAIN`, and move that data into place.

    The steps are ordered so that, wherever the process is killed, the folder's record never names one job while `data`
    holds the complete data of the other.
    """
    data = folder.child(DATA)
    check_no_link(data)
    discard_prepared(data)
    if is_prepared(data):
        raise JobError(f"can't delete the earlier job's data in {data.shown}. Choose another --out.")
    write_record(folder, new)
    fresh = folder.child(DATA_AGAIN)
    record_last = sorted(prepared_files(fresh), key=lambda name: name == PreparedRecord.FILE)
    for name in record_last:
        data.make(posixpath.dirname(name))
        folder.move(f"{DATA_AGAIN}/{name}", f"{DATA}/{name}")
    discard_prepared(fresh)
    folder.discard(FAILED)


def discard_other_data(folder: Folder, used: Prepared) -> None:
    """Delete a failed job's data from a finished run's folder, where it would be mistaken for the run's own.

    The data is compared by content, so the run's real input is kept, whatever path it was given by.
    """
    data = folder.child(DATA)
    if is_prepared(data) and open_prepared(data).identity != used.identity:
        discard_prepared(data)


def _prepares_the_same(before: StartedRecord, new: StartedRecord) -> bool:
    same_files = new.files is not None and new.files == before.files
    if before.given.get("model") == new.given.get("model"):  # Only the earlier job has chosen its model yet.
        before = dataclasses.replace(before, config=before.config | {"model": new.config["model"]})
    return same_files and _etl_identity(before.identity) == _etl_identity(new.identity)


def _etl_identity(identity: Identity) -> Identity:
    return {key: value for key, value in identity.items() if not key.startswith(TRAINING_ONLY_KEYS)}
