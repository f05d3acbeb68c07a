"""Open a scan's files.

pyarrow opens them where it is sure to find what Hadoop does: on the local file system, and on S3 with plain keys. For
any other store the driver's JVM fetches the bytes, which a task's Python worker can't ask for.
"""

from __future__ import annotations

import io
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.fs as pafs

from ..._base.errors import DatasetError, Declined
from ..._base.stores import s3
from ..._base.stores.hadoop import Settings

CONNECT_SECONDS = 5
ICEBERG_SCHEME = "iceberg"  # java/IcebergFiles.java puts it before a location that Hadoop may not know.

OpenInJvm = Callable[[str, int | None], io.RawIOBase]  # It takes a URI, and the file's size if that is known.


class Stores:
    """The file systems of a scan's files.

    `hadoop_settings(prefix)` returns the settings that start with the prefix, with the prefix removed.

    Attributes:
        jvm_reason: Why some files need the driver's JVM, or None. Only without one can this be sent to a task.
    """

    def __init__(
        self, uris: Iterable[str], hadoop_settings: Callable[[str], Mapping[str, str]], open_in_jvm: OpenInJvm
    ) -> None:
        self._filesystems: dict[tuple[str, str], pafs.FileSystem] = {}
        self.jvm_reason: str | None = None
        for scheme, host in {_scheme_and_host(uri) for uri in uris}:
            try:
                self._filesystems[scheme, host] = _filesystem(scheme, host, hadoop_settings)
            except Declined as reason:
                self.jvm_reason = str(reason)
        self._open_in_jvm = open_in_jvm if self.jvm_reason else None

    def is_in_jvm(self, uri: str) -> bool:
        return _scheme_and_host(uri) not in self._filesystems

    def open(self, uri: str, size: int | None = None) -> pa.NativeFile:
        """Open a file. Passing its `size` may save a request."""
        if self._open_in_jvm and self.is_in_jvm(uri):
            return pa.PythonFile(self._open_in_jvm(uri, size), "r")
        parts = urllib.parse.urlsplit(uri)
        if is_local(uri):
            path = urllib.request.url2pathname(parts.path)
        else:
            path = parts.netloc + urllib.parse.unquote(parts.path)
        return self._filesystems[_scheme_and_host(uri)].open_input_file(path)


def is_local(uri: str) -> bool:
    return uri.startswith("file:")


def _scheme_and_host(uri: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(uri)
    return parts.scheme, parts.netloc


def _filesystem(scheme: str, host: str, hadoop_settings: Callable[[str], Mapping[str, str]]) -> pafs.FileSystem:
    """Return pyarrow's own file system for a store. Raises `Declined`."""
    if (scheme, host) == ("file", ""):
        return pafs.LocalFileSystem()
    if scheme == "s3a":
        return _s3(host, hadoop_settings(s3.PREFIX))
    if scheme == ICEBERG_SCHEME:
        raise Declined("only the table's own FileIO is set up to read the files")
    raise Declined(f"the files are on {scheme}://, which only Hadoop is set up to read")


def _s3(bucket: str, values: Mapping[str, str]) -> pafs.FileSystem:
    """Connect with Hadoop's keys and endpoint, so that a bucket of the same name elsewhere is never read."""
    settings = s3.BucketSettings(Settings({s3.PREFIX + name: value for name, value in values.items()}), bucket)
    try:
        settings.check()
        options = settings.options()
    except DatasetError as error:
        raise Declined(str(error).partition(". ")[0]) from None
    if "access_key" not in options:
        raise Declined("Hadoop gets its credentials for S3 from elsewhere than fs.s3a.access.key and secret.key")
    return pafs.S3FileSystem(
        **{"region": "us-east-1"} | options,
        connect_timeout=CONNECT_SECONDS,
        retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=2),
    )
