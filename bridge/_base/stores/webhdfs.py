"""A pyarrow file system for HDFS's REST interface, which needs neither libhdfs nor a JVM.

It also runs on executors, which have no WebHDFS library. fsspec's client would mistake an outage for an empty folder.
"""

from __future__ import annotations

import contextlib
import http.client
import io
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import pyarrow as pa
import pyarrow.fs as pafs

TIMEOUT_SECONDS = 120
ERRORS = {
    "FileNotFoundException": FileNotFoundError,
    "AccessControlException": PermissionError,
    "SecurityException": PermissionError,
    "InvalidToken": PermissionError,
}


class StandbyError(OSError):
    """This name node is not the active one."""


class WebHdfs(pafs.FileSystemHandler):
    """A WebHDFS client. A path counts as missing only if HDFS says so, and any other failure is an `OSError`.

    HDFS leaves the umask and the number of replicas to its client, so they are sent with each request that creates
    something.
    """

    def __init__(
        self, name_nodes: Sequence[str], login: Mapping[str, str], umask: int, replication: str | None = None
    ) -> None:
        self._name_nodes = list(name_nodes)
        self._login = dict(login)
        self._umask = umask
        self._replication = {"replication": replication} if replication else {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WebHdfs) and sorted(self._name_nodes) == sorted(other._name_nodes)

    def get_type_name(self) -> str:
        return "webhdfs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: Sequence[str]) -> list[pafs.FileInfo]:
        return [self._info(path) for path in paths]

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        folder = selector.base_dir
        try:
            statuses = self._call_name_node("GET", folder, "LISTSTATUS")["FileStatuses"]["FileStatus"]
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        if any(not status["pathSuffix"] for status in statuses):
            raise NotADirectoryError(f"{folder} is a file")
        return [_file_info(posixpath.join(folder, status["pathSuffix"]), status) for status in statuses]

    def create_dir(self, path: str, recursive: bool) -> None:
        self._call_name_node("PUT", path, "MKDIRS", **self._permissions(0o777))

    def delete_dir(self, path: str) -> None:
        self._call_name_node("DELETE", path, "DELETE", recursive="true")

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        for entry in self.get_file_info_selector(pafs.FileSelector(path, allow_not_found=missing_dir_ok)):
            self.delete_dir(entry.path)

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("the root of HDFS is never emptied")

    def delete_file(self, path: str) -> None:
        self._call_name_node("DELETE", path, "DELETE")

    def move(self, source: str, target: str) -> None:
        self._call_name_node("PUT", source, "RENAME", destination=target, renameoptions="OVERWRITE")

    def copy_file(self, source: str, target: str) -> None:
        with self.open_input_stream(source) as original, self.open_output_stream(target, None) as copy:
            copy.upload(original)

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self.open_input_file(path)

    def open_input_file(self, path: str) -> pa.NativeFile:
        size = self._call_name_node("GET", path, "GETFILESTATUS")["FileStatus"]["length"]
        return pa.PythonFile(Download(self, path, size), "r")

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        options = self._permissions(0o666) | self._replication
        data_node = self._call_name_node("PUT", path, "CREATE", overwrite="true", noredirect="true", **options)[
            "Location"
        ]
        return pa.PythonFile(Upload(data_node), "w")

    def open_append_stream(self, path: str, metadata: object) -> pa.NativeFile:
        raise io.UnsupportedOperation("files are written once, never appended to")

    def read(self, path: str, start: int, length: int) -> bytes:
        data_node = self._call_name_node("GET", path, "OPEN", offset=start, length=length, noredirect="true")[
            "Location"
        ]
        with contextlib.closing(_request("GET", data_node)) as connection:
            data = _response_body(connection)
        if len(data) != length:
            raise OSError(f"HDFS gave {len(data):,} of {length:,} bytes")
        return data

    def _permissions(self, mode: int) -> dict[str, str]:
        """Return the permission arguments. As in Hadoop's client, the unmasked mode applies under a default ACL."""
        return {"permission": f"{mode & ~self._umask:o}", "unmaskedpermission": f"{mode:o}"}

    def _info(self, path: str) -> pafs.FileInfo:
        try:
            return _file_info(path, self._call_name_node("GET", path, "GETFILESTATUS")["FileStatus"])
        except FileNotFoundError:
            return pafs.FileInfo(path, pafs.FileType.NotFound)

    def _call_name_node(self, method: str, path: str, operation: str, **arguments: object) -> Any:
        """Send a request to the active name node, and return its JSON reply. That node is tried first from then on."""
        query = urlencode({"op": operation} | self._login | arguments, quote_via=quote)
        problems = []
        for node in self._name_nodes:
            try:
                with contextlib.closing(
                    _request(method, f"{node}/webhdfs/v1{quote(path or '/')}?{query}")
                ) as connection:
                    body = _response_body(connection)
            except (StandbyError, ConnectionError) as error:
                problems.append(str(error))
                continue
            self._name_nodes = [node, *(other for other in self._name_nodes if other != node)]
            return json.loads(body or b"{}")
        raise OSError(
            f"{'; '.join(problems)}. Check that HDFS is up, or name the name node's web address, as in "
            "webhdfs://HOST:9870/path"
        )


class Download(io.RawIOBase):
    """A file that is open for reading. Each read is one request, so read in large pieces."""

    def __init__(self, filesystem: WebHdfs, path: str, size: int) -> None:
        self._filesystem = filesystem
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = self._size - self._position
        length = remaining if size < 0 else min(size, remaining)
        data = self._filesystem.read(self._path, self._position, length) if length > 0 else b""
        self._position += len(data)
        return data


class Upload(io.RawIOBase):
    """A file that is written as one chunked request. Only `close` learns whether the data node stored it."""

    def __init__(self, url: str) -> None:
        self._connection: http.client.HTTPConnection | None = None
        self._connection = _request("PUT", url, {"Transfer-Encoding": "chunked"})
        self._position = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        assert self._connection
        size = memoryview(data).nbytes
        if size:  # An empty chunk would end the file.
            with _naming_network_errors(self._connection):
                self._connection.send(b"".join([b"%x\r\n" % size, data, b"\r\n"]))
        self._position += size
        return size

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        connection, self._connection = self._connection, None
        super().close()
        if connection:
            with contextlib.closing(connection):
                with _naming_network_errors(connection):
                    connection.send(b"0\r\n\r\n")
                _response_body(connection)


def _file_info(path: str, status: Mapping[str, Any]) -> pafs.FileInfo:
    if status["type"] == "DIRECTORY":
        return pafs.FileInfo(path, pafs.FileType.Directory)
    return pafs.FileInfo(path, pafs.FileType.File, size=status["length"])


def _request(method: str, url: str, headers: Mapping[str, str] | None = None) -> http.client.HTTPConnection:
    parts = urlsplit(url)
    connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connection_class(parts.netloc, timeout=TIMEOUT_SECONDS)
    csrf_header = {"X-XSRF-HEADER": "1"}  # Some clusters require this header.
    with _naming_network_errors(connection):
        connection.request(method, f"{parts.path}?{parts.query}", headers=csrf_header | dict(headers or {}))
    return connection


def _response_body(connection: http.client.HTTPConnection) -> bytes:
    """Return the response's body, or raise the `OSError` that matches HDFS's exception."""
    with _naming_network_errors(connection):
        response = connection.getresponse()
        body = response.read()
    if response.status < 300:
        return body
    try:
        remote = json.loads(body)["RemoteException"]
    except (ValueError, KeyError):
        error_class = PermissionError if response.status in (401, 403) else OSError
        raise error_class(f"{connection.host}:{connection.port} answered {response.status} {response.reason}") from None
    message = str(remote.get("message")).partition("\n")[0]
    if remote["exception"] == "StandbyException":
        raise StandbyError(f"{connection.host}:{connection.port} is on standby")
    raise ERRORS.get(remote["exception"], OSError)(message)


@contextlib.contextmanager
def _naming_network_errors(connection: http.client.HTTPConnection) -> Iterator[None]:
    """Turn a network failure into a `ConnectionError` that names the host but not the URL, which may hold a token."""
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise ConnectionError(f"no answer from WebHDFS at {connection.host}:{connection.port} ({error})") from None
