"""From a URI to a file system of pyarrow and a path on it."""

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
OPTIONS = re.compile(r"\?[\w.-]+=")  # any other question mark belongs to the path, as in a pattern
PATH_CHARACTERS = "/:@!$&'()*+,;="


def without_secrets(uri: str) -> str:
    """Without its login and its options. What Azure has before the @ is the container."""
    address = _address_and_options(uri)[0].rstrip("/")
    return address if CONTAINER_AT_ACCOUNT.fullmatch(address) else re.sub(r"://[^/]*@", "://", address)


def path_of(uri: str) -> str:
    """As a file system that the user made would take it."""
    address = without_secrets(uri)
    if azure := CONTAINER_AT_ACCOUNT.fullmatch(address):
        return azure[1] + azure[3]
    scheme, _, rest = address.partition("://")
    return rest.removeprefix(urlsplit(address).netloc) if scheme.lower() in HDFS else rest


def filesystem_of(uri: str) -> tuple[pafs.FileSystem, str, str]:
    """The file system, the path on it, and the reason why nothing may be written there, if there is one.

    A URI with options, or for S3 with a login, takes nothing from Hadoop. The others mean what they do to Spark.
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
    """Hadoop resolves `..` and doubled slashes, which a store would take as parts of a name."""
    return posixpath.normpath(re.sub("/+", "/", path)) if path else path


def _address_and_options(uri: str) -> tuple[str, str]:
    options = OPTIONS.search(uri)
    start = options.start() if options else len(uri)
    return uri[:start], uri[start:]


def _escaped(uri: str) -> str:
    """A path may hold what a URI can't, such as brackets and spaces. To Spark, a % is itself too."""
    address, options = _address_and_options(uri)
    scheme, _, rest = address.partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority}{slash}{quote(path, safe=PATH_CHARACTERS)}{options}"


def _is_s3a(scheme: str) -> bool:
    if scheme == "s3":
        return (hadoop_settings().get("fs.s3.impl") or "").endswith("S3AFileSystem")
    return scheme in ("s3a", "s3n")
