"""Find the name nodes behind an `hdfs://` or `webhdfs://` URI."""

from __future__ import annotations

import getpass
import os
from urllib.parse import SplitResult, urlsplit

import pyarrow.fs as pafs

from ..errors import DatasetError
from .hadoop import Settings, unsupported_setting_message
from .permissions import hadoop_umask
from .webhdfs import WebHdfs

DEFAULT_PORTS = {"http": 9870, "https": 9871}
ENCRYPTED_TRAFFIC = {
    "dfs.encrypt.data.transfer": "true",
    "dfs.data.transfer.protection": "privacy",
    "hadoop.rpc.protection": "privacy",
}


def hdfs_filesystem(uri: SplitResult, settings: Settings) -> pafs.FileSystem:
    """Return a WebHDFS file system for the URI, or libhdfs if Kerberos is on and no delegation token is available."""
    if not uri.netloc:
        uri = _default_filesystem(settings)
    client = settings.unless_ignored(f"fs.{uri.scheme}.impl")
    if client and not client.startswith("org.apache.hadoop.hdfs."):
        advice = "That class may map the path to another place, so name that place."
        raise DatasetError(unsupported_setting_message(f"fs.{uri.scheme}.impl", advice))
    login = {"user.name": uri.username or os.environ.get("HADOOP_USER_NAME") or getpass.getuser()}
    if settings.get("hadoop.security.authentication") == "kerberos":
        token = settings.delegation_token(f"{uri.scheme}://{uri.netloc}/")
        if token is None:  # Without a JVM, only libhdfs can use a Kerberos login.
            return pafs.HadoopFileSystem.from_uri(f"hdfs://{uri.netloc}/")
        login = {"delegation": token}
    handler = WebHdfs(name_nodes(uri, settings), login, hadoop_umask(settings), settings.get("dfs.replication"))
    return pafs.PyFileSystem(handler)


def name_nodes(uri: SplitResult, settings: Settings) -> list[str]:
    """Return the web addresses of the URI's name nodes. A name service has several, of which one is active."""
    protocol = _protocol(uri, settings)
    authority = uri.netloc.rpartition("@")[2]
    key = f"dfs.namenode.{protocol}-address"
    if members := settings.get(f"dfs.ha.namenodes.{authority}"):
        addresses = [settings.get(f"{key}.{authority}.{member.strip()}") for member in members.split(",")]
        if not all(addresses):
            raise DatasetError(f"Hadoop's settings lack {key} for a name node of {authority}. Add it to hdfs-site.xml.")
        return [f"{protocol}://{address}" for address in addresses]
    if uri.scheme != "hdfs" and uri.port:
        return [f"{protocol}://{authority}"]
    if address := settings.get(f"{key}.{authority}"):
        return [f"{protocol}://{address}"]

    # The general setting may describe another cluster, so only its port is used.
    host = authority.removesuffix(f":{uri.port}")
    port = urlsplit(f"//{settings.get(key) or ''}").port or DEFAULT_PORTS[protocol]
    return [f"{protocol}://{host}:{port}"]


def _protocol(uri: SplitResult, settings: Settings) -> str:
    """Return "http" or "https". Raises `DatasetError` if Hadoop's client would encrypt and HTTPS is not offered."""
    policy = (settings.get("dfs.http.policy") or "").upper()
    if uri.scheme == "swebhdfs" or policy == "HTTPS_ONLY":
        return "https"
    for name, value in ENCRYPTED_TRAFFIC.items():
        if uri.scheme == "hdfs" and (settings.unless_ignored(name) or "").lower() == value:
            if policy == "HTTP_AND_HTTPS":
                return "https"
            advice = "WebHDFS would send rows in the clear. Turn on HTTPS with dfs.http.policy, or give a swebhdfs URI."
            raise DatasetError(unsupported_setting_message(name, advice))
    return "http"


def _default_filesystem(settings: Settings) -> SplitResult:
    default = urlsplit(settings.get("fs.defaultFS") or "")
    if not default.scheme.endswith("hdfs"):
        raise DatasetError(
            "the path names no host, and Hadoop's fs.defaultFS is not an HDFS. Set HADOOP_CONF_DIR, or write "
            "webhdfs://HOST:9870/path."
        )
    return default
