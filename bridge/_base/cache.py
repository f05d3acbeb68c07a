"""A cache of local copies of remote files, which has a bounded size and is shared between processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from .errors import DatasetError
from .storage import Folder

T = TypeVar("T")

DEFAULT_SIZE = 16 << 30
CACHE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(arrow|part)")


class DataFile(NamedTuple):
    """A stored file, by its path inside its folder. All four fields together identify a cached copy."""

    path: str
    rows: int
    bytes: int
    crc32: int


@dataclass(frozen=True)
class Cache:
    """A folder that holds at most `size` bytes of copies.

    A download holds a lock for its file's name, and eviction holds a lock for the whole folder.
    """

    given: Path | None  # If None, each machine uses its own default folder.
    size: int

    @property
    def folder(self) -> Path:
        return self.given or _default_folder()

    def check(self) -> None:
        """Raise `OSError` unless files can be written in the cache's folder."""
        self._make_folder()
        tempfile.TemporaryFile(dir=self.folder).close()

    def use(self, remote: Folder, entry: DataFile, open_copy: Callable[[str], T], fresh: bool = False) -> T:
        """Call `open_copy` on a local copy of the file, which can't be evicted during the call.

        The file is downloaded if it isn't cached, if `open_copy` finds the cached copy damaged, or with `fresh`.
        """
        if entry.bytes > self.size:
            raise DatasetError(
                f"{remote.show(entry.path)} has {entry.bytes:,} bytes, and the cache holds {self.size:,}. "
                "Pass a larger cache_size."
            )
        copy = self.folder / f"{hashlib.sha256(repr(tuple(entry)).encode()).hexdigest()[:32]}.arrow"
        try:
            self._make_folder()
            with self._lock(copy.name[:2]):
                if copy.exists() and not fresh:
                    with contextlib.suppress(DatasetError):
                        os.utime(copy)
                        return open_copy(str(copy))
                copy.unlink(missing_ok=True)
                return self._download(remote, entry, copy, open_copy)
        except DatasetError:
            raise
        except OSError as error:
            raise _unwritable(copy, error) from error

    def _download(self, remote: Folder, entry: DataFile, copy: Path, open_copy: Callable[[str], T]) -> T:
        part = copy.with_suffix(".part")

        def fetch() -> None:
            stream = remote.fs.open_input_stream(remote.path(entry.path), compression=None)
            with stream as source, part.open("r+b", buffering=0) as file:
                # Reading one byte past the expected size reveals a file that grew, without fetching the rest.
                while chunk := source.read(min(32 << 20, entry.bytes + 1 - file.tell())):
                    try:
                        while chunk:
                            chunk = chunk[file.write(chunk) :]
                    except OSError as error:
                        raise _unwritable(part, error) from error
                file.truncate()

        try:
            while not self._reserve(part, entry.bytes):
                time.sleep(0.05)  # For now, other processes' downloads fill the cache.
            remote.attempt("read", entry.path, fetch)
            opened = open_copy(str(part))
            with self._lock("folder"):
                part.replace(copy)
            return opened
        finally:
            part.unlink(missing_ok=True)

    def _reserve(self, part: Path, size: int) -> bool:
        """Evict the least recently used copies until `size` bytes fit, and claim them. Return whether they fit."""
        with self._lock("folder"):
            part.unlink(missing_ok=True)
            files = []
            for path in self.folder.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if CACHE_FILE_NAME.fullmatch(path.name):
                        status = path.stat()
                        files.append((status.st_mtime_ns, status.st_size, path))
            total = sum(file_size for _, file_size, _ in files)
            for _, file_size, path in sorted(files):
                if total + size <= self.size:
                    break
                holds_lock = path.name[:2] == part.name[:2]
                lock = contextlib.nullcontext() if holds_lock else self._lock(path.name[:2], timeout=0)
                with contextlib.suppress(Timeout), lock:  # A copy that is in use stays.
                    path.unlink(missing_ok=True)
                    total -= file_size
            if total + size > self.size:
                return False
            with part.open("wb") as file:
                file.truncate(size)
            return True

    def _make_folder(self) -> None:
        """Create the folder. A default one is private, since other users may have no access to the remote store."""
        is_named = self.given or os.environ.get("TENSORSPAN_CACHE")
        self.folder.mkdir(mode=0o777 if is_named else 0o700, parents=True, exist_ok=True)

    def _lock(self, name: str, timeout: float = -1) -> BaseFileLock:
        """Return a file lock. It gets the file's current mode, since older versions of filelock ignore the umask."""
        path = self.folder / f"{name}.lock"
        with path.open("ab") as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
        return FileLock(path, timeout=timeout, mode=mode)


def cache_at(folder: str | os.PathLike[str] | None, size: int | None) -> Cache:
    return Cache(_absolute(folder) if folder else None, DEFAULT_SIZE if size is None else size)


def _default_folder() -> Path:
    """Choose the default folder.

    A container has no writable home, but it has local folders that YARN or Spark names and later clears.
    """
    if folder := os.environ.get("TENSORSPAN_CACHE"):
        return _absolute(folder)
    if folders := os.environ.get("LOCAL_DIRS") or os.environ.get("SPARK_LOCAL_DIRS"):
        return _absolute(folders.split(",")[0]) / "tensorspan-cache"
    return _absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tensorspan"


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _unwritable(path: Path, error: OSError) -> DatasetError:
    return DatasetError(f"can't write the cache file {path}: {error}. Pass another cache, or a smaller cache_size.")
