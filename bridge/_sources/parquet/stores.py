"""Open a scan's files on the file systems where pyarrow is sure to find what Hadoop does: the local one, and S3."""

from __future__ import annotations

import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.fs as pafs

from ..._base.errors import DatasetError, Declined
from ..._base.stores import s3
from ..._base.stores.hadoop import Settings

CONNECT_SECONDS = 5


class Stores:
    """The file systems of a scan's files. The constructor raises `Declined` if one is not supported.

    `hadoop_settings(prefix)` returns the settings that start with the prefix, with the prefix removed.
    """

    def __init__(self, uris: Iterable[str], hadoop_settings: Callable[[str], Mapping[str, str]]) -> None:
        self._filesystems: dict[tuple[str, str], pafs.FileSystem] = {}
        for scheme, host in {_scheme_and_host(uri) for uri in uris}:
            if (scheme, host) == ("file", ""):
                self._filesystems[scheme, host] = pafs.LocalFileSystem()
            elif scheme == "s3a":
                self._filesystems[scheme, host] = _s3(host, hadoop_settings(s3.PREFIX))
            else:
                raise Declined(f"the files are on {scheme}://, which only Hadoop is set up to read")

    def open(self, uri: str) -> pa.NativeFile:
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
