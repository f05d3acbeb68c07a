"""Configure pyarrow's Azure client from an `abfss://` URI and Hadoop's `fs.azure.*` settings."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow.fs as pafs

from ..errors import DatasetError
from .allow_list import AllowList
from .hadoop import Settings, unsupported_setting_message
from .permissions import UMASK, hadoop_umask

PREFIX = "fs.azure."
SERVICE_UMASK = 0o027  # what Azure applies when the client sends no umask
ENDS_IN_HOST = re.compile(r".*\.(dfs|blob)\.[\w-]+\.[\w.-]+")
LOGIN_ADVICE = "Give an account key, a fixed SAS token, a client secret, a managed identity or a workload identity."
KEY_ADVICE = "pyarrow can't use a client-provided key. Let the storage account encrypt with that key."
ALLOW_LIST = AllowList(
    allowed="""
        account.key account.auth.type account.oauth.* account.oauth2.* sas.* account.hns.enabled
        account.throttling.* account.operation.* account.expect.* always.use.https analysis.* apache.* appendblob.*
        atomic.* authorization.caching.* block.* blob.* buffer.* cluster.* concurrentRequestCount.*
        createRemoteFileSystemDuringInitialization custom.token.fetch.* data.blocks.* disable.* enable.* footer.*
        http.* identity.* infinite-lease.* io.* lease.* list.* metric.* networking.* oauth.token.fetch.* read.*
        readahead* rename.* saskey.* shellkeyprovider.* skipUserGroupMetadataDuringInitialization ssl.* tracing*
        abfs.latency.* client.correlationid use.upn user.agent.* write.*
    """,
    refused={"encryption.*": KEY_ADVICE, "client-provided-encryption-key": KEY_ADVICE, "account.*": LOGIN_ADVICE},
    refused_for_writing={},
)


@dataclass(frozen=True)
class AccountSettings:
    """The settings of one storage account. One whose name ends in the account's host overrides the general one."""

    settings: Settings
    host: str

    def get(self, name: str) -> str | None:
        return self.settings.secret(f"{PREFIX}{name}.{self.host}") or self.settings.secret(PREFIX + name)

    def check(self) -> str:
        """Raise `DatasetError` if the settings rule out reading. Return why they rule out writing, if they do."""
        names = self.settings.names(PREFIX)
        own = f".{self.host}"
        full_names = {name: PREFIX + name for name in names if not ENDS_IN_HOST.fullmatch(name)}
        full_names |= {name.removesuffix(own): PREFIX + name for name in names if name.endswith(own)}
        ALLOW_LIST.check(self.settings, full_names, lambda name: (self.get(name) or "").endswith(".SimpleKeyProvider"))
        if hadoop_umask(self.settings) & ~SERVICE_UMASK and not self.settings.is_ignored(UMASK):
            return unsupported_setting_message(
                UMASK, "Azure would apply its own umask of 027. Close the folder with a default ACL."
            )
        return ""

    def options(self) -> dict[str, Any]:
        """Return `AzureFileSystem`'s arguments. The host names the cloud, as in `account.dfs.core.chinacloudapi.cn`."""
        account, _, domain = self.host.partition(".")
        options = {"account_name": account}
        for service in ("blob", "dfs"):
            options[f"{service}_storage_authority"] = re.sub(r"\.(dfs|blob)\.", f".{service}.", f".{domain}", count=1)
        return options | self._login()

    def _login(self) -> dict[str, Any]:
        """Return the login arguments. Given none, pyarrow tries Azure's variables and the machine's identities."""
        kind = self.get("account.auth.type") or "SharedKey"
        provider = (self.get("account.oauth.provider.type") or "").rpartition(".")[2]
        if kind == "SharedKey":
            if key := self.get("account.key"):
                return {"account_key": key}
            self.settings.check_key_stores()
            return {}
        if kind == "SAS" and (token := self.get("sas.fixed.token")):
            return {"sas_token": token}
        if kind == "OAuth" and provider in ("MsiTokenProvider", "WorkloadIdentityTokenProvider"):
            return {}
        if kind == "OAuth" and provider == "ClientCredsTokenProvider":
            endpoint = urlsplit(self.get("account.oauth2.client.endpoint") or "")
            authority = urlsplit(os.environ.get("AZURE_AUTHORITY_HOST", "https://login.microsoftonline.com"))
            if endpoint.hostname not in (authority.hostname, "login.windows.net"):
                raise DatasetError(
                    f"pyarrow would send the client secret to {authority.hostname}, and not to the host of "
                    f"{PREFIX}account.oauth2.client.endpoint. Put that host's URL in AZURE_AUTHORITY_HOST, for the "
                    "driver and the executors."
                )
            return {
                "tenant_id": endpoint.path.strip("/").partition("/")[0],
                "client_id": self.get("account.oauth2.client.id"),
                "client_secret": self.get("account.oauth2.client.secret"),
            }
        if self.settings.is_ignored(f"{PREFIX}account.auth.type"):
            return {}
        raise DatasetError(unsupported_setting_message(f"{PREFIX}account.auth.type", LOGIN_ADVICE))


def azure_filesystem(host: str, settings: Settings) -> tuple[pafs.FileSystem, str]:
    """Return the account's file system, and the reason why it may not be written or an empty string."""
    account = AccountSettings(settings, host)
    unwritable = account.check()
    options = account.options()
    if not hasattr(pafs, "AzureFileSystem"):
        raise DatasetError("this pyarrow can't reach Azure. Upgrade it to 16 or newer, or use a mounted path.")
    try:
        return pafs.AzureFileSystem(**options), unwritable
    except (TypeError, ValueError) as error:  # Older versions of pyarrow accept only an account key.
        raise DatasetError(
            f"pyarrow can't log in as {PREFIX}account.auth.type asks ({error}). Complete that login's settings, "
            "upgrade pyarrow, or give an account key."
        ) from None
