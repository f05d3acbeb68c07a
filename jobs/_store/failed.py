"""A job that fails between its ETL and its first checkpoint keeps its data, and any next job may have its folder."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from tensorspan.bridge._base.storage import Folder

from .._base.console import Console
from .._config.config import Config
from .._config.identity import Identity
from .checkpoint_files import saved_steps
from .prepared import is_prepared
from .records import PreparedRecord, StartedRecord, read_record, write_record
from .run import CHECKPOINTS, DATA, is_finished

FAILED = "failed"  # an empty file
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


def take_over(folder: Folder, now: StartedRecord, config: Config, keep_data: bool) -> None:
    """Make the folder the new job's. The data stays if that job is sure to prepare the same, or with `keep_data`."""
    before = read_record(folder, StartedRecord)
    data = folder.child(DATA)
    same_files = now.files is not None and now.files == before.files
    if same_files and _of_the_etl(before.identity) == _of_the_etl(now.identity) and is_prepared(data):
        write_record(data, dataclasses.replace(read_record(data, PreparedRecord), given=config.given))
    elif not keep_data:
        data.discard("", folder=True)
    write_record(folder, now)
    folder.discard(FAILED)


def _of_the_etl(identity: Identity) -> Identity:
    return {key: value for key, value in identity.items() if not key.startswith(AFTER_THE_ETL)}
