"""Manage scratch folders for repaired copies of input files.

Executors must be able to read the copies, so the folders lie in the job's output, which executors can see. The input
may lie there too. So scratch folders are hidden, and each job deletes those that killed jobs left behind.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tensorspan.bridge._base.spark import is_this_machine
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge._base.stores.uris import is_known_to_spark

from .._artifacts.own_files import SCRATCH_PREFIX
from .files import is_remote, local_path

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

NAME = re.compile(re.escape(SCRATCH_PREFIX) + r"(?P<second>\d+)-(?P<machine>[0-9a-f]{8})-[0-9a-f]{16}")
# If no lock can tell whether a folder's job still runs, the folder counts as abandoned at this age.
ABANDONED_SECONDS = 7 * 24 * 3600
# Hadoop's glob `folder/*` also matches a hidden folder, and reads what isn't hidden in it. So the files are hidden
# twice.
INNER = ".files"

_used: set[str] = set()  # The remote scratch folders that hold files. Most jobs repair nothing, and never open theirs.


def scratch_name() -> str:
    """Return a new name for a scratch folder, which says when and on which machine it was made."""
    return f"{SCRATCH_PREFIX}{int(time.time())}-{_this_machine()}-{uuid.uuid4().hex[:16]}"


@contextlib.contextmanager
def scratch_in(spark: SparkSession, parent: str) -> Iterator[str]:
    """Yield the path or URI of a scratch folder below `parent`, and delete the folder afterwards.

    A temporary folder on the driver is used instead if `parent` is local and doesn't exist, or if it is remote and
    Spark either runs on this machine or can't reach it.
    """
    if is_remote(parent) and not is_this_machine(spark) and is_known_to_spark(parent):
        chosen = _remote_scratch(parent)
    elif not is_remote(parent) and local_path(parent).is_dir():
        chosen = _local_scratch(str(local_path(parent)))
    else:
        chosen = _local_scratch(tempfile.gettempdir())
    with chosen as scratch:
        yield scratch


@contextlib.contextmanager
def shared_folder(scratch: str) -> Iterator[tuple[Path, str]]:
    """Yield a new local folder to fill, and the URI at which Spark finds its files once the block has ended."""
    if not is_remote(scratch):
        folder = tempfile.mkdtemp(prefix="staged-", dir=scratch)
        yield Path(folder), f"file:{folder}"
        return
    name = f"staged-{uuid.uuid4().hex}"
    remote = folder_at(scratch).child(name)
    remote.check_writable()
    with _local_scratch(tempfile.gettempdir()) as folder:
        yield Path(folder), f"{scratch}/{name}"
        _used.add(scratch)
        local = folder_at(folder)
        for file in local.files():
            remote.copy_from(local, file)


@contextlib.contextmanager
def _local_scratch(parent_path: str) -> Iterator[str]:
    """Yield a new folder that only this user can enter, and that stays locked for as long as its job runs."""
    parent = folder_at(parent_path)
    with contextlib.suppress(OSError):
        _clear_abandoned(parent, os.listdir(parent.root))
    scratch = parent.child(scratch_name())
    os.mkdir(scratch.root, 0o700)
    try:
        with scratch.locked(BlockingIOError(f"another process has locked {scratch.shown}")):
            scratch.make(INNER)
            yield scratch.path(INNER)
    finally:
        scratch.discard("", folder=True)


@contextlib.contextmanager
def _remote_scratch(parent_uri: str) -> Iterator[str]:
    name = scratch_name()
    scratch = f"{parent_uri}/{name}/{INNER}"
    try:
        yield scratch
    finally:
        if scratch in _used:
            _used.remove(scratch)
            parent = folder_at(parent_uri)
            parent.discard(name, folder=True)
            with contextlib.suppress(OSError):
                _clear_abandoned(parent, [entry.base_name for entry in parent.list()])


def _clear_abandoned(parent: Folder, names: Iterable[str]) -> None:
    """Delete the scratch folders among `names` whose jobs no longer run."""
    for match in filter(None, map(NAME.fullmatch, names)):
        scratch = parent.child(match[0])
        is_old = time.time() - int(match["second"]) > ABANDONED_SECONDS
        # A job creates the inner folder only once it holds the lock. A network mount may not show other machines'
        # locks.
        with contextlib.suppress(OSError):  # Its job still runs, or it belongs to another user.
            if is_old or (match["machine"] == _this_machine() and scratch.exists(INNER)):
                with scratch.locked(BlockingIOError()) as has_locks:
                    if is_old or has_locks:
                        scratch.discard("", folder=True)


def _this_machine() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
