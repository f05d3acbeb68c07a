"""Check Hadoop's `fs.gs.*` settings. pyarrow's GCS client takes none of them, so those that matter are refused."""

from __future__ import annotations

import os

from .allow_list import AllowList
from .hadoop import Settings

PREFIX = "fs.gs."
KEY_FILE = "auth.service.account.json.keyfile"
ALLOW_LIST = AllowList(
    allowed="""
        project.id system.bucket working.dir application.* batch.* bidi.* block.size bucket.delete.* checksum.*
        client.* cloud.logging.* cooperative.* copy.* create.* fadvise.* glob.* grpc.* hierarchical.* http.* implicit.*
        impl.disable.cache inputstream.* io.* lazy.* list.* marker.* max.* metadata.* metrics.* operation.*
        outputstream.* parent.* path.encoding performance.* reported.* rewrite.* status.* tracelog.* vectored.* write.*
    """,
    refused={
        "auth.*": "Put the account's key file in GOOGLE_APPLICATION_CREDENTIALS, for the driver and the executors.",
        "encryption.*": "pyarrow can't use a client-provided key. Give the bucket a default key.",
    },
    refused_for_writing={},
)
USUAL_VALUES = {
    "auth.type": ("COMPUTE_ENGINE", "APPLICATION_DEFAULT", "SERVICE_ACCOUNT_JSON_KEYFILE"),
    "auth.service.account.enable": ("true",),
    "storage.root.url": ("https://storage.googleapis.com/",),
}


def check_gcs(settings: Settings) -> str:
    """Raise `DatasetError` if the settings rule out reading. Return why they rule out writing, if they do."""

    def is_satisfied(name: str) -> bool:
        value = settings.get(full_names[name]) or ""
        if name == KEY_FILE:
            return value == os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if name == "impl":
            return value.endswith("GoogleHadoopFileSystem")
        return value in USUAL_VALUES.get(name, ())

    # The connector also reads its login settings under the prefix "google.cloud.auth.".
    full_names = {f"auth.{name}": f"google.cloud.auth.{name}" for name in settings.names("google.cloud.auth.")}
    full_names |= {name: PREFIX + name for name in settings.names(PREFIX)}
    return ALLOW_LIST.check(settings, full_names, is_satisfied)
