"""Configure pyarrow's S3 client with the endpoint and the credentials in Hadoop's `fs.s3a.*` settings."""

from __future__ import annotations

import os
import re
from typing import Any

import pyarrow.fs as pafs

from ..errors import DatasetError
from .allow_list import AllowList
from .hadoop import Settings, unsupported_setting_message

PREFIX = "fs.s3a."
# Spark 3 sets this endpoint by itself, and pyarrow can't follow it to a bucket's region.
GLOBAL_ENDPOINT = "s3.amazonaws.com"
AWS_ENDPOINT = re.compile(r".*\.amazonaws\.com(\.cn)?(:\d+)?/?")
REGION_IN_ENDPOINT = re.compile(r"(?:^|\.)s3[\w.-]*?[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.")

PROVIDER = "aws.credentials.provider"
ROLE_PROVIDER = "AssumedRoleCredentialProvider"
KEY_PROVIDERS = ("TemporaryAWSCredentialsProvider", "SimpleAWSCredentialsProvider")
# These providers search where pyarrow's AWS library does: variables, files, and the machine's or container's role.
AWS_PROVIDER = re.compile(r"Default|EnvironmentVariable|Profile|WebIdentity|IAMInstance|Instance|(EC2)?Container")

ALGORITHMS = ("encryption.algorithm", "server-side-encryption-algorithm")
ENCRYPTION_ADVICE = "pyarrow can't ask for it. Make it the bucket's default encryption, which needs no setting."
# Before version 16, pyarrow puts the bucket into the path at any endpoint but that of AWS.
HAS_VIRTUAL_HOSTS = "force_virtual_addressing" in (pafs.S3FileSystem.__doc__ or "")
ALLOW_LIST = AllowList(
    allowed="""
        endpoint endpoint.region path.style.access connection.* access.key secret.key session.token acl.default
        aws.credentials.provider assumed.role.* proxy.host proxy.port proxy.username proxy.password proxy.ssl.enabled
        analytics.* attempts.* audit.* block.size bucket.probe buffer.dir bulk.* change.detection.* checksum.*
        classloader.* committer.* create.checksum.* create.conditional.* create.performance cross.region.*
        directory.* downgrade.* etag.* executor.* experimental.* fast.* impl.disable.cache input.* list.* max.*
        metadatastore.* authoritative.* metrics.* multiobjectdelete.* multipart.* optimized.* paging.* performance.*
        prefetch.* readahead.* request.md5.header retry.* s3guard.* select.* socket.* ssl.channel.mode
        thread.* threads.* user.agent.* vectored.*
    """,
    refused={
        "accesspoint.*": "Write the access point's alias in place of the bucket's name.",
        "delegation.token.*": "Give keys in fs.s3a.access.key and fs.s3a.secret.key, or in AWS's variables.",
        "security.credential.provider.path": "Name the key store in hadoop.security.credential.provider.path.",
    },
    refused_for_writing={
        "encryption.*": ENCRYPTION_ADVICE,
        "server-side-encryption*": ENCRYPTION_ADVICE,
        "create.storage.class": "Choose the storage class with a lifecycle rule of the bucket.",
        "create.header.*": "pyarrow can't add headers to an upload.",
        "object.content.encoding": "pyarrow can't add headers to an upload.",
    },
)


class BucketSettings:
    """The settings of one bucket. A per-bucket setting overrides the general one, even if it is empty."""

    def __init__(self, settings: Settings, bucket: str) -> None:
        self.settings = settings
        self.bucket = bucket
        names = settings.names(PREFIX)
        own = f"bucket.{bucket}."
        self._full_names = {name: PREFIX + name for name in names if not name.startswith("bucket.")}
        self._full_names |= {name.removeprefix(own): PREFIX + name for name in names if name.startswith(own)}

    def get(self, name: str) -> str | None:
        return self.settings.get(self._full_name(name))

    def secret(self, name: str) -> str | None:
        """Return a secret. Its per-bucket name is always tried, since `names` doesn't list a key store's entries."""
        own = self.settings.secret(f"{PREFIX}bucket.{self.bucket}.{name}")
        return own or self.settings.secret(self._full_name(name))

    def check(self) -> str:
        """Raise `DatasetError` if the settings rule out reading. Return why they rule out writing, if they do."""
        unwritable = ALLOW_LIST.check(self.settings, self._full_names, self._is_satisfied)
        for name in ALGORITHMS:
            algorithm = self.secret(name)
            if not algorithm or self._is_satisfied(name) or self.settings.is_ignored(self._full_name(name)):
                continue
            if algorithm == "SSE-C" or algorithm.startswith("CSE"):  # Reading needs the client's key too.
                self._refuse(name, "pyarrow can't use a client-provided key. Use a bucket with default encryption.")
            unwritable = unsupported_setting_message(self._full_name(name), ENCRYPTION_ADVICE)
        return unwritable

    def options(self) -> dict[str, Any]:
        """Return the arguments of `S3FileSystem` that Hadoop's settings determine."""
        options = self._address() | self._credentials(PROVIDER)
        if host := self.get("proxy.host"):
            login = {"username": self.secret("proxy.username") or "", "password": self.secret("proxy.password") or ""}
            scheme, usual_port = ("https", 443) if self._is_true("proxy.ssl.enabled") else ("http", 80)
            port = int(self.get("proxy.port") or usual_port)
            options["proxy_options"] = {"scheme": scheme, "host": host, "port": port} | login
        # Hadoop writes "BucketOwnerRead" for S3's "bucket-owner-read".
        if acl := self.get("acl.default"):
            options["default_metadata"] = {"ACL": re.sub(r"(?<=[a-z])(?=[A-Z])", "-", acl).lower()}
        return {name: value for name, value in options.items() if value}

    def _is_satisfied(self, name: str) -> bool:
        """Return whether a setting asks only for what happens anyway."""
        if name in ALGORITHMS:  # AWS encrypts every new object with at least AES256.
            return self.secret(name) == "AES256" and bool(AWS_ENDPOINT.fullmatch(self._endpoint() or GLOBAL_ENDPOINT))
        # The other encryption settings matter only through the algorithm, which is checked separately.
        if name.startswith(("encryption.", "server-side-encryption")):
            return True
        return name == "impl" and "S3AFileSystem" in (self.get(name) or "")

    def _endpoint(self) -> str | None:
        return self.get("endpoint") or endpoint_of_environment()

    def _address(self) -> dict[str, Any]:
        scheme, _, endpoint = (self.get("endpoint") or "").rstrip("/").rpartition("://")
        if not scheme and (self.get("connection.ssl.enabled") or "").lower() == "false":
            scheme = "http"
        is_path_style = self._is_true("path.style.access")
        if endpoint == GLOBAL_ENDPOINT:
            endpoint = ""
        region = self.get("endpoint.region")
        if region in ("sdk", "ec2"):  # These values leave the region to AWS's library.
            region = None
        if not region and (named := REGION_IN_ENDPOINT.search(endpoint)):
            region = named[1]
        return {
            "endpoint_override": endpoint,
            "scheme": scheme,
            "region": region,
        } | ({"force_virtual_addressing": True} if endpoint and not is_path_style and HAS_VIRTUAL_HOSTS else {})

    def _credentials(self, setting: str) -> dict[str, Any]:
        """Return the credentials of the first provider in `setting` that has any. Given none, pyarrow searches."""
        listed = re.findall(r"(\w+)\s*(?:,|$)", self.get(setting) or "")
        for provider in listed or KEY_PROVIDERS:
            if provider in KEY_PROVIDERS:
                if keys := self._keys(with_token=provider.startswith("Temporary")):
                    return keys
            elif provider.startswith("Anonymous"):
                return {"anonymous": True}
            elif provider == ROLE_PROVIDER and setting == PROVIDER:
                return self._role()
            elif AWS_PROVIDER.match(provider):
                break
            elif not self.settings.is_ignored(self._full_name(setting)):
                self._refuse(setting, f"{provider} runs only in a JVM. Give keys, or use AWS's variables or files.")
        if set(listed or KEY_PROVIDERS) & set(KEY_PROVIDERS):
            self.settings.check_key_stores()
        return {}

    def _keys(self, with_token: bool) -> dict[str, Any]:
        keys = {"access_key": self.secret("access.key"), "secret_key": self.secret("secret.key")}
        if with_token:
            keys["session_token"] = self.secret("session.token")
        return keys if all(keys.values()) else {}

    def _role(self) -> dict[str, Any]:
        """Return the arguments for assuming a role, and refuse the settings that pyarrow can't follow.

        pyarrow assumes a role only with credentials that it finds itself, at AWS's own STS endpoint, and with no
        policy.
        """
        if not self.get("assumed.role.arn"):
            raise DatasetError(f"Hadoop's settings have {ROLE_PROVIDER}, and no role. Set {PREFIX}assumed.role.arn.")
        for name, advice in {
            "assumed.role.policy": "Attach the policy to a role of its own, and name that role.",
            "assumed.role.sts.endpoint": "pyarrow asks AWS's own service for a role. Give that role's keys.",
        }.items():
            if self.settings.unless_ignored(self._full_name(name)):
                self._refuse(name, advice)
        key = self._credentials("assumed.role.credentials.provider").get("access_key")
        if (
            key
            and key != os.environ.get("AWS_ACCESS_KEY_ID")
            and not self.settings.is_ignored(self._full_name("access.key"))
        ):
            self._refuse(
                "access.key",
                "A role is assumed only with the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, so put these "
                "there, for the driver and the executors.",
            )
        return {
            "role_arn": self.get("assumed.role.arn"),
            "session_name": self.get("assumed.role.session.name"),
            "external_id": self.get("assumed.role.external.id"),
        }

    def _full_name(self, name: str) -> str:
        return self._full_names.get(name, PREFIX + name)

    def _is_true(self, name: str) -> bool:
        return (self.get(name) or "").lower() == "true"

    def _refuse(self, name: str, advice: str) -> None:
        raise DatasetError(unsupported_setting_message(self._full_name(name), advice))


def s3_filesystem(bucket: str, settings: Settings) -> tuple[pafs.FileSystem, str]:
    """Return the bucket's file system, and the reason why it may not be written or an empty string.

    Whatever Hadoop's settings leave open comes from AWS's environment variables.
    """
    bucket_settings = BucketSettings(settings, bucket)
    unwritable = bucket_settings.check()
    options = bucket_settings.options()
    if endpoint := endpoint_of_environment():
        options.setdefault("endpoint_override", endpoint)
    if not options.keys() & {"endpoint_override", "region"}:
        options["region"] = pafs.resolve_s3_region(bucket)
    return pafs.S3FileSystem(**options), unwritable


def endpoint_of_environment() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def check_emrfs(settings: Settings) -> str:
    """Return the reason why `s3://` may not be written, if Amazon EMR's connector is set to encrypt with a key."""
    for name in ("fs.s3.cse.enabled", "fs.s3.serverSideEncryption.kms.keyId"):
        if (settings.unless_ignored(name) or "false").lower() != "false":
            return unsupported_setting_message(name, ENCRYPTION_ADVICE)
    return ""
