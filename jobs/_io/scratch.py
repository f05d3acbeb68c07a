"""A place for repaired copies of input files. Executors must see those, and they do see the job's output.

That may be the folder that the input lies in. So scratch folders are hidden, and each job clears those of killed jobs.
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
ABANDONED_SECONDS = 7 * 24 * 3600  # where no lock tells whether a folder's job still runs, its age has to
INNER = ".files"  # Hadoop's `folder/*` matches a hidden folder too, and then reads what isn't hidden in it

_used: set[str] = set()  # the remote ones that hold anything. Most jobs repair nothing, and never open theirs


def scratch_name() -> str:
    """A new name, which says when and on which machine its folder was made."""
    return f"{SCRATCH_PREFIX}{int(time.time())}-{_this_machine()}-{uuid.uuid4().hex[:16]}"


@contextlib.contextmanager
def scratch_in(spark: SparkSession, parent: str) -> Iterator[str]:
    """A folder below `parent`, as a path or a URI. It is the driver's own if Spark has no need or no way to share."""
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
    """A new local folder to fill, and the URI at which Spark finds its files after the block."""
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
    """It is locked for as long as its job lives, and only this user can enter it."""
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
    for match in filter(None, map(NAME.fullmatch, names)):
        scratch = parent.child(match[0])
        is_old = time.time() - int(match["second"]) > ABANDONED_SECONDS
        # A job makes the inner folder once it has its lock. A network mount may not show other machines' locks.
        with contextlib.suppress(OSError):  # its job still runs, or it is another user's
            if is_old or (match["machine"] == _this_machine() and scratch.exists(INNER)):
                with scratch.locked(BlockingIOError()) as has_locks:
                    if is_old or has_locks:
                        scratch.discard("", folder=True)


def _this_machine() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
