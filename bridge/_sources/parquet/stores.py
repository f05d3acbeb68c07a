"""The file systems on which pyarrow is sure to find the file that Hadoop means: the local one, and S3."""

from __future__ import annotations

import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.fs as pafs

from ..._base.errors import Declined

S3_PREFIX = "fs.s3a."
CONNECT_SECONDS = 5


class Stores:
    """`hadoop_settings` gives the settings that start with a prefix, without it."""

    def __init__(self, uris: Iterable[str], hadoop_settings: Callable[[str], Mapping[str, str]]) -> None:
        self._filesystems: dict[tuple[str, str], pafs.FileSystem] = {}
        for scheme, host in {_home(uri) for uri in uris}:
            if (scheme, host) == ("file", ""):
                self._filesystems[scheme, host] = pafs.LocalFileSystem()
            elif scheme == "s3a":
                self._filesystems[scheme, host] = _s3(host, hadoop_settings(S3_PREFIX))
            else:
                raise Declined(f"the files are on {scheme}://, which only Hadoop is set up to read")

    def open(self, uri: str) -> pa.NativeFile:
        parts = urllib.parse.urlsplit(uri)
        if is_local(uri):
            path = urllib.request.url2pathname(parts.path)
        else:
            path = parts.netloc + urllib.parse.unquote(parts.path)
        return self._filesystems[_home(uri)].open_input_file(path)


def is_local(uri: str) -> bool:
    return uri.startswith("file:")


def _home(uri: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(uri)
    return parts.scheme, parts.netloc


def _s3(bucket: str, settings: Mapping[str, str]) -> pafs.FileSystem:
    """With Hadoop's endpoint, so that a bucket of the same name elsewhere is never read, and with its keys."""

    def setting(name: str) -> str | None:
        return settings.get(f"bucket.{bucket}.{name}") or settings.get(name) or None

    if not setting("access.key") or not setting("secret.key"):
        raise Declined("Hadoop gets its credentials for S3 from elsewhere than fs.s3a.access.key and secret.key")
    if setting("accesspoint.arn"):
        raise Declined(f"the bucket {bucket} stands for an access point")
    scheme, _, endpoint = (setting("endpoint") or "").rpartition("://")
    return pafs.S3FileSystem(
        access_key=setting("access.key"),
        secret_key=setting("secret.key"),
        session_token=setting("session.token"),
        region=setting("endpoint.region") or "us-east-1",
        endpoint_override=endpoint or None,
        scheme=scheme or ("http" if setting("connection.ssl.enabled") == "false" else "https"),
        connect_timeout=CONNECT_SECONDS,
        retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=2),
    )
