"""Resolve a URI to a pyarrow file system and a path on it."""

from __future__ import annotations

import posixpath
import re
from urllib.parse import quote, unquote, urlsplit

import pyarrow.fs as pafs

from .azure import azure_filesystem
from .gcs import check_gcs
from .hadoop import hadoop_settings
from .hdfs import hdfs_filesystem
from .s3 import check_emrfs, s3_filesystem

HDFS = ("hdfs", "webhdfs", "swebhdfs")
AZURE = ("abfs", "abfss")
CONTAINER_AT_ACCOUNT = re.compile(r"abfss?://([^/:@]+)@([^/]+\.[^/]+)(.*)")
AZURE_HOST = re.compile(r"[^.]+\.(.+\.)?(dfs|blob)\..+")
OPTIONS = re.compile(r"\?[\w.-]+=")  # Any other question mark is part of the path, as in a glob pattern.
PATH_CHARACTERS = "/:@!$&'()*+,;="


def without_secrets(uri: str) -> str:
    """Remove a URI's login and options. In an Azure URI the part before the @ is the container, so it stays."""
    address = _address_and_options(uri)[0].rstrip("/")
    return address if CONTAINER_AT_ACCOUNT.fullmatch(address) else re.sub(r"://[^/]*@", "://", address)


def path_of(uri: str) -> str:
    """Return a URI's path in the form that a file system supplied by the user expects."""
    address = without_secrets(uri)
    if azure := CONTAINER_AT_ACCOUNT.fullmatch(address):
        return azure[1] + azure[3]
    scheme, _, rest = address.partition("://")
    return rest.removeprefix(urlsplit(address).netloc) if scheme.lower() in HDFS else rest


def filesystem_of(uri: str) -> tuple[pafs.FileSystem, str, str]:
    """Return the file system, the path on it, and the reason why it may not be written or an empty string.

    A URI with options, or an S3 URI with a login, ignores Hadoop's settings. Any other URI means what it does to Spark.
    """
    uri = _escaped(uri)
    parts = urlsplit(uri)
    path = _normalized(unquote(path_of(uri)))
    unwritable = ""
    if not parts.query:
        if parts.scheme in HDFS:
            return hdfs_filesystem(parts, hadoop_settings()), path, ""
        if _is_s3a(parts.scheme) and not parts.username:
            filesystem, unwritable = s3_filesystem(parts.netloc, hadoop_settings())
            return filesystem, path, unwritable
        if (azure := CONTAINER_AT_ACCOUNT.fullmatch(uri)) and AZURE_HOST.fullmatch(azure[2]):
            filesystem, unwritable = azure_filesystem(azure[2], hadoop_settings())
            return filesystem, path, unwritable
        if parts.scheme == "gs" and not parts.username:
            unwritable = check_gcs(hadoop_settings())
        if parts.scheme == "s3" and not parts.username:
            unwritable = check_emrfs(hadoop_settings())
    filesystem, path = pafs.FileSystem.from_uri(re.sub(r"^s3[an]://", "s3://", uri))
    return filesystem, path, unwritable


def is_known_to_spark(uri: str) -> bool:
    scheme = urlsplit(uri).scheme
    if scheme == "s3":
        return hadoop_settings().get("fs.s3.impl") is not None
    return scheme in (*HDFS, *AZURE, "s3a", "gs")


def _normalized(path: str) -> str:
    """Resolve `..` and doubled slashes as Hadoop does. An object store would take them as part of a name."""
    return posixpath.normpath(re.sub("/+", "/", path)) if path else path


def _address_and_options(uri: str) -> tuple[str, str]:
    options = OPTIONS.search(uri)
    start = options.start() if options else len(uri)
    return uri[:start], uri[start:]


def _escaped(uri: str) -> str:
    """Percent-encode the path, which may contain brackets and spaces. A % is encoded too: Spark takes it literally."""
    address, options = _address_and_options(uri)
    scheme, _, rest = address.partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority}{slash}{quote(path, safe=PATH_CHARACTERS)}{options}"


def _is_s3a(scheme: str) -> bool:
    if scheme == "s3":
        return (hadoop_settings().get("fs.s3.impl") or "").endswith("S3AFileSystem")
    return scheme in ("s3a", "s3n")
