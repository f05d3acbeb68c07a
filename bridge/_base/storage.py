"""Read and write the files of a folder on any file system, with retries and readable errors."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import posixpath
import re
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from .errors import DamagedError, DatasetError
from .stores.uris import filesystem_of, path_of, without_secrets

if TYPE_CHECKING:
    import fsspec

T = TypeVar("T")
FileSystem: TypeAlias = "pafs.FileSystem | fsspec.AbstractFileSystem"

RETRY_PAUSES = (0.2, 0.6, 2.0, 5.0)
COPY_BYTES = 16 << 20


@dataclass(frozen=True)
class Folder:
    """A folder on a pyarrow file system. Its methods take relative names, and raise `DatasetError`.

    `shown` is the path to use in messages, without a URI's credentials and options. `unwritable` is empty, or the
    reason why nothing may be written here: Hadoop's settings ask for a kind of write that tensorspan can't make.
    """

    fs: pafs.FileSystem
    root: str
    shown: str
    unwritable: str = ""

    @property
    def local(self) -> bool:
        return isinstance(self.fs, pafs.LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        """Whether this is an object store, where a folder is only a prefix of its files' names."""
        return self.fs.type_name in ("s3", "gcs", "abfs")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def show(self, name: str) -> str:
        return f"{self.shown}/{name}" if name else self.shown

    def child(self, name: str) -> Folder:
        return Folder(self.fs, self.path(name), self.show(name), self.unwritable)

    def info(self, name: str = "") -> pafs.FileInfo:
        return self.attempt("look at", name, lambda: _file_info(self.fs, self.path(name)))

    def exists(self, name: str = "") -> bool:
        return bool(self.info(name).type != pafs.FileType.NotFound)

    def list(self, name: str = "") -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self.path(name), allow_not_found=True)
        return self.attempt("list", name, lambda: self.fs.get_file_info(selector))

    def read(self, name: str) -> bytes:
        def whole() -> bytes:
            with self.fs.open_input_stream(self.path(name), compression=None) as file:
                return bytes(file.read())

        return self.attempt("read", name, whole)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        self.check_writable()
        with self._naming_errors("write", name), self.fs.open_output_stream(self.path(name), compression=None) as file:
            yield file

    def check_writable(self) -> None:
        if self.unwritable:
            raise DatasetError(f"can't write to {self.shown}: {self.unwritable}")

    def check_shared(self, probe: str) -> None:
        """Raise `DatasetError` unless this executor sees the file `probe`, which the driver has created."""
        if not self.exists(probe):
            raise DatasetError(
                f"the executor on {socket.gethostname()} doesn't see the folder that the driver made in {self.shown}.\n"
                "Give a path that all machines share, such as a network mount or s3://bucket/path."
            )

    def files(self) -> Iterator[str]:
        """Yield the relative paths of all files in this folder and below it."""
        for entry in self.list():
            if entry.is_file:
                yield entry.base_name
            else:
                yield from (f"{entry.base_name}/{name}" for name in self.child(entry.base_name).files())

    def copy_from(self, source: Folder, name: str) -> None:
        """Copy the file `name` from another folder. This avoids pyarrow's `copy_files`, which ignores upload errors."""

        def copy() -> None:
            with (
                source.fs.open_input_stream(source.path(name), compression=None) as original,
                self.fs.open_output_stream(self.path(name), compression=None) as file,
            ):
                while piece := original.read(COPY_BYTES):
                    file.write(piece)

        self.make(posixpath.dirname(name))
        self.attempt(f"copy {source.show(name)} to", name, copy)

    def move(self, name: str, new_name: str) -> None:
        """Rename a file, replacing any file that has the new name."""
        self.check_writable()
        with self._naming_errors("write", new_name):
            try:
                self.fs.move(self.path(name), self.path(new_name))
            except NotImplementedError:  # Azure can rename only in an account with a hierarchical namespace.
                self.fs.copy_file(self.path(name), self.path(new_name))
                self.discard(name)

    def read_checked(self, name: str, sha256: str) -> bytes:
        data = self.read(name)
        if hashlib.sha256(data).hexdigest() != sha256:
            raise self.damaged(name, "its checksum doesn't match")
        return data

    def read_json(self, name: str, format: str, version: int, check: Callable[[Any], None] | None = None) -> Any:
        """Read a file that `write_json` wrote, and verify its format, its version and its checksum.

        `version` is the newest one that the caller can read. `check` is called with the body before the checksum is
        verified.
        """
        try:
            body = json.loads(self.read(name))
            if body.get("format") != format:
                raise DatasetError(f"{self.show(name)} doesn't have the format {format}. Check the path.")
            if body["version"] > version:
                raise DatasetError(
                    f"{self.show(name)} has format version {body['version']}, and this tensorspan reads up to "
                    f"{version}. Upgrade tensorspan."
                )
            if check:
                check(body)
            if body.pop("sha256") != json_sha256(body):
                raise ValueError("its checksum doesn't match")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(name, error) from None
        return body

    def write_json(self, name: str, body: dict[str, Any], scratch: str = "") -> None:
        """Write `body` atomically as JSON, with its checksum under the key "sha256"."""
        self.publish(name, json.dumps(body | {"sha256": json_sha256(body)}, indent=1).encode(), scratch)

    def damaged(self, name: str, problem: object) -> DatasetError:
        return DamagedError.of(f"{self.show(name)} is damaged: {problem}", "Restore it, or write it again.")

    def publish(self, name: str, data: bytes, scratch: str = "") -> None:
        """Write a file atomically. Where that takes a temporary file, it goes into the subfolder `scratch`."""
        # An upload to S3 or GCS is atomic. Azure's is not: it empties a file as soon as the file is opened.
        if self.fs.type_name in ("s3", "gcs"):
            # pyarrow completes an abandoned upload, so Ctrl-C must not reach the thread that writes.
            with ThreadPoolExecutor(1, "tensorspan-publish") as thread:
                thread.submit(self._write, name, data).result()
            return
        temporary = posixpath.join(scratch, f"{uuid.uuid4().hex}.tmp")
        try:
            self._write(temporary, data)
            self.sync(temporary)
            self.move(temporary, name)
        except BaseException:
            self.discard(temporary)
            raise

    def _write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def sync(self, name: str) -> None:
        if self.local:
            with self._naming_errors("write", name), open(self.path(name), "rb+") as file:
                os.fsync(file.fileno())

    def make(self, name: str) -> None:
        """Create the subfolder `name` and its parents. An object store needs none."""
        self.check_writable()
        # pyarrow would look up the bucket and write each parent, which an access role may forbid.
        if self.is_object_store:
            return
        with self._naming_errors("create", name):
            self.fs.create_dir(self.path(name))

    def discard(self, name: str, *, folder: bool = False) -> None:
        """Delete an unused file or folder, and ignore failures, since the next write clears what is left."""
        if self.unwritable:
            return
        with contextlib.suppress(OSError):
            try:
                (self.fs.delete_dir if folder else self.fs.delete_file)(self.path(name))
            except OSError as error:
                # A role that is limited to `run/*` may delete the contents of `run`, but not `run` itself.
                if folder and _is_denied_by_s3(error):
                    for entry in self.list(name):
                        self.child(name).discard(entry.base_name, folder=not entry.is_file)

    @contextlib.contextmanager
    def locked(self, busy: Exception) -> Iterator[bool]:
        """Lock this folder, which must exist, and yield whether its file system supports locks.

        Raises `busy` if another process holds the lock. The lock is on the folder itself, so it needs no file, and it
        ends with its process.
        """
        if not self.local or sys.platform == "win32":
            yield False
            return
        import fcntl  # Windows has no fcntl.

        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                has_locks = True
            except BlockingIOError:
                raise busy from None
            except OSError:
                has_locks = False
            yield has_locks
        finally:
            os.close(descriptor)

    def attempt(self, verb: str, name: str, action: Callable[[], T]) -> T:
        """Run a read or a copy and, on a remote store, retry it after an error that may be transient.

        This also runs on executors, which have no retry library. pyarrow's own retries stop once a response's body has
        begun.
        """
        with self._naming_errors(verb, name):
            for pause in () if self.local else RETRY_PAUSES:
                try:
                    return action()
                except (FileNotFoundError, PermissionError, DatasetError):
                    raise
                except OSError as error:
                    if re.search(r"ACCESS_DENIED|SIGNATURE_DOES_NOT|INVALID_ACCESS_KEY", str(error)):
                        raise
                    time.sleep(pause)
            return action()

    @contextlib.contextmanager
    def _naming_errors(self, verb: str, name: str) -> Iterator[None]:
        """Turn an `OSError` into a `DatasetError` that names the action and the file."""
        try:
            yield
        except DatasetError:
            raise
        except FileNotFoundError as error:
            fix = "Check the path, restore it, or write it again." if verb == "read" else "Check the path."
            raise DamagedError.of(f"can't {verb} {self.show(name)}: it is missing", fix) from error
        except OSError as error:
            full = " Free some space, or choose another path." if error.errno == errno.ENOSPC else ""
            raise DatasetError(f"can't {verb} {self.show(name)}: {error}.{full}") from error


def _file_info(fs: pafs.FileSystem, path: str) -> pafs.FileInfo:
    """Return a path's type and size, from listings if S3 denies the direct request.

    S3 doesn't tell a role that is limited to `run/*` whether `run` exists.
    """
    try:
        return fs.get_file_info(path)
    except OSError as error:
        if not _is_denied_by_s3(error):
            raise
    if fs.get_file_info(pafs.FileSelector(path, allow_not_found=True)):
        return pafs.FileInfo(path, pafs.FileType.Directory)
    try:
        siblings = fs.get_file_info(pafs.FileSelector(posixpath.dirname(path), allow_not_found=True))
    except OSError as error:
        if not _is_denied_by_s3(error):
            raise
        siblings = []
    return next((entry for entry in siblings if entry.path == path), pafs.FileInfo(path, pafs.FileType.NotFound))


def _is_denied_by_s3(error: OSError) -> bool:
    return "ACCESS_DENIED" in str(error)


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def folder_at(path: str | os.PathLike[str], filesystem: FileSystem | None = None) -> Folder:
    """Return the `Folder` at a local path, at a URI, or at a path on a pyarrow or fsspec `filesystem`."""
    # Hadoop writes "file:/data" for "file:///data".
    text = re.sub(r"^([a-zA-Z][a-zA-Z0-9+.-]+):/(?!/)", r"\1:///", os.fspath(path))
    if text.startswith("dbfs:") and filesystem is None:
        raise DatasetError(
            f"can't use {os.fspath(path)}: only Spark knows dbfs:. Give its path under /dbfs or /Volumes."
        )
    uri = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", text)
    shown = without_secrets(text) if uri else text.rstrip("/")
    if not text:
        raise DatasetError("the path is empty. Name a folder.")
    unwritable = ""
    if filesystem is not None:
        root = path_of(text) if uri else shown
    elif not uri:
        filesystem = pafs.LocalFileSystem()
        root = os.path.expanduser(text)
    else:
        try:
            filesystem, root, unwritable = filesystem_of(text)
        except DatasetError as error:
            raise DatasetError(f"can't use {shown}: {error}") from None
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"can't use {shown}: {str(error).replace(text, shown)}. Pass filesystem=.") from None
    if not isinstance(filesystem, pafs.FileSystem):
        local = type(filesystem).__name__ == "LocalFileSystem"
        filesystem = pafs.LocalFileSystem() if local else pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    if isinstance(filesystem, pafs.LocalFileSystem):
        root = os.path.abspath(root)  # Executors have a different working directory.
    return Folder(filesystem, root.rstrip("/"), shown, unwritable)
